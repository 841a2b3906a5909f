"""Write large numbers and durations the way people say them."""


def count(value: float, prefixes: str = " kMBT") -> str:
    """1234567 as 1.23M."""
    power = 0
    while abs(value) >= 999.5 and power < len(prefixes) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g}{prefixes[power].strip()}" if abs(value) < 999.5 else f"{value:,.0f}{prefixes[power]}"


def flop_rate(per_second: float) -> str:
    text = count(per_second, " kMGTPE")
    return f"{text[:-1]} {text[-1]}FLOP/s" if text[-1].isalpha() else f"{text} FLOP/s"


def memory(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def duration(seconds: float) -> str:
    """The two largest units: 45s, 3m 05s, 2h 10m or 4d 06h."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"
