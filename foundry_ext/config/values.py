"""The kinds of value that settings take, each with a plain message for a wrong one."""

import math
import re
from collections import defaultdict
from functools import partial
from typing import Annotated, Literal, TypeGuard

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TIME = re.compile(rf"(?P<amount>{_NUMBER.pattern})(?P<unit>iter|ep|ba|sp|tok|dur|sec)")
_CLOCK_TIME = re.compile(r"(?=.)(\d+h)?(\d+m)?(\d+s)?")
_SPELT_TIME = re.compile(r"(\d+\.?\d*)(s|m|h|d|second|min|minute|hr|hour|day)s?")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIME_UNITS = "1000ba (batches), 2ep (epochs), 5e9tok (tokens), 4096sp (samples) or 0.1dur (of the run)"
_RANK_FIELDS = "rank local_rank node_rank world_size local_world_size"
_TIME_FIELDS = (
    "epoch batch batch_in_epoch sample sample_in_epoch token token_in_epoch total_wct epoch_wct batch_wct"
)
_FLAG = TypeAdapter(bool)


def as_number(value: object) -> object:
    """A number that was written in quotes, such as '3e-4' or '1_000'; anything else as it is."""
    if not isinstance(value, str) or not _NUMBER.fullmatch(value.strip()):
        return value
    return float(value) if re.search("[.eE]", value) else int(value)


def split_time(time: int | str) -> tuple[float, str]:
    """The amount and unit of a time in Composer's notation, where a bare number counts epochs."""
    if isinstance(time, int):
        return time, "ep"
    match = _TIME.fullmatch(time)
    if match:
        return float(match["amount"]), match["unit"]
    return sum(int(amount) * _SECONDS[unit] for amount, unit in re.findall(r"(\d+)([hms])", time)), "sec"


def _number(value: object) -> int | float:
    value = as_number(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError("expected a number")
    return value


def _is_whole(value: object, least: float = -math.inf) -> TypeGuard[int | float]:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return value % 1 == 0 and value >= least


def _whole(value: object) -> int:
    value = as_number(value)
    if not _is_whole(value):
        raise ValueError("expected a whole number")
    return int(value)


def _time(value: object) -> int | str:
    value = as_number(value)
    if _is_whole(value, 0):
        return int(value)
    text = value.replace(" ", "").lower() if isinstance(value, str) else ""
    if _TIME.fullmatch(text) or _CLOCK_TIME.fullmatch(text):
        amount, unit = split_time(text)
        if _is_whole(amount, 0) or (unit == "dur" and amount >= 0):
            return text
    match = _SPELT_TIME.fullmatch(text)  # such as 30min, which Composer can't read
    if match and not text.endswith("ms"):
        return f"{math.ceil(float(match[1]) * _SECONDS[match[2][0]])}sec"
    raise ValueError(f"expected a time such as {_TIME_UNITS}")


def _template(text: str, numbers: str, allows_others: bool = False) -> str:
    """Composer leaves a placeholder that it doesn't know as text, so `{step}` would name every file alike."""
    known = {"run_name": "", **dict.fromkeys(numbers.split(), 0)}
    fields = defaultdict(str, known)  # formatting adds the unknown ones
    try:
        text.format_map(fields)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        if "positional" not in str(error):
            raise ValueError(f"can't be filled in ({error}). Write a placeholder as {{run_name}}") from None
    unknown = sorted(fields.keys() - known.keys())
    if unknown and not allows_others:
        listed = ", ".join(f"{{{name}}}" for name in known)
        raise ValueError(
            f"{{{unknown[0]}}} is no placeholder. Use {listed}. "
            f"To keep it as text, as a run that began with it does, write {{{{{unknown[0]}}}}}"
        )
    return text


def _time_with_unit(value: object) -> str:
    time = _time(value)
    if isinstance(time, int):
        raise ValueError(f"expected a time with its unit, such as {time}ba for batches")
    return time


def _run_length(time: int | str) -> int | str:
    amount, unit = split_time(time)
    if unit == "dur" or not amount:
        raise ValueError("expected a length above zero, such as 1000ba, 2ep or 5e9tok")
    return time


def _in_steps(time: str) -> str:
    if split_time(time)[1] != "ba":
        raise ValueError("expected a number of steps, such as 100ba")
    return time


def _count_or_all(count: int) -> int:
    if count < 1 and count != -1:
        raise ValueError("expected 1 or more, or -1")
    return count


def _flag_or_period(value: object) -> bool | int | str:
    if _lower_case(value) == "selective":
        return "selective"
    value = as_number(value)
    if _is_whole(value, 0):
        return int(value) or False
    try:
        return _FLAG.validate_python(value)
    except ValueError:
        raise ValueError("expected true, false, selective, or n for every n-th block") from None


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_lower_case)
Number = Annotated[float, BeforeValidator(_number)]
NonNegative = Annotated[Number, Field(ge=0)]
Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1)]
CountOrAll = Annotated[Whole, AfterValidator(_count_or_all)]
Template = Annotated[str, AfterValidator(partial(_template, numbers=_RANK_FIELDS))]
TimedTemplate = Annotated[str, AfterValidator(partial(_template, numbers=f"{_RANK_FIELDS} {_TIME_FIELDS}"))]
LoadTemplate = Annotated[str, AfterValidator(partial(_template, numbers=_RANK_FIELDS, allows_others=True))]
Time = Annotated[int | str, PlainValidator(_time)]
TimeWithUnit = Annotated[str, PlainValidator(_time_with_unit)]
Steps = Annotated[TimeWithUnit, AfterValidator(_in_steps)]
RunLength = Annotated[Time, AfterValidator(_run_length)]
RowsOrAuto = Annotated[Count | Literal["auto"], AnyCase]
FlagOrPeriod = Annotated[bool | int | Literal["selective"], PlainValidator(_flag_or_period)]
