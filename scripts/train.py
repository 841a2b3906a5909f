"""Train from a YAML file: composer [-n N] scripts/train.py FILE [dotted.key=value ...]"""

import sys

from foundry_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
