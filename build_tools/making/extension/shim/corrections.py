"""The flags that have one right value for this torch and this wheel, and the cures for sources that time has broken."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

NATIVE = re.compile(r'"?-m(?:arch|tune|cpu)=native[+\w]*"?')
ABI = re.compile(r"_GLIBCXX_USE_CXX11_ABI=(\d)")
_STANDARD = re.compile(r"(-std=(?:c|gnu)\+\+)(\w\w)")
_YEARS = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}
# Projects that read the build machine's features pass these beside -march=native.
_FEATURE = re.compile(r"-D__(AVX|SSE[34]|FMA|F16C|SVE)\w*__(=1)?|-m(avx|sse[34]|ssse3|fma|f16c|amx|bmi)[\w.-]*")
_DEFAULT_STANDARD = 17  # of the pinned gcc and nvcc
_COMMON_HEADERS = "algorithm array cstring functional limits memory numeric optional stdexcept string tuple utility"


def for_any_processor(words: Sequence[str]) -> list[str]:
    if not any(map(NATIVE.search, words)):
        return list(words)
    only_tunes = all("-mtune" in found for word in words for found in NATIVE.findall(word))
    kept = (re.sub(rf"[, ]?{NATIVE.pattern}", "", word) for word in words if only_tunes or not _FEATURE.fullmatch(word))
    return [word for word in kept if word not in ("", "-Xcompiler=")]


def with_abi(words: Sequence[str], abi: int) -> list[str]:
    wanted = f"_GLIBCXX_USE_CXX11_ABI={abi}"
    is_implied = abi == 1 or any(map(ABI.search, words))
    return [ABI.sub(wanted, word) for word in words] + ([] if is_implied else [f"-D{wanted}"])


def standard_of(words: Iterable[str]) -> int:
    """The last one counts."""
    named = [match[2] for word in words if word.startswith("-std=") and (match := _STANDARD.match(word))]
    return _year(named[-1]) if named else _DEFAULT_STANDARD


def with_standard(words: Sequence[str], standard: int) -> list[str]:
    def raised(match: re.Match[str]) -> str:
        return match[0] if _year(match[2]) >= standard else f"{match[1]}{standard}"

    kept = [_STANDARD.sub(raised, word) if word.startswith(("-std=", "-Xcompiler=")) else word for word in words]
    return kept + ([] if standard_of(kept) >= standard else [f"-std=c++{standard}"])


def _year(name: str) -> int:
    return _YEARS.get(name, int(name) if name.isdecimal() else 99)


@dataclass(frozen=True)
class CompilerCure:
    """Tried on a C++ or CUDA file that failed with an error which matches `sign`."""

    sign: str
    change: str
    headers: str = ""
    host_flag: str = ""
    drops: str = "(?!)"

    def applied(self, words: Sequence[str], is_nvcc: bool) -> list[str]:
        kept = [word for word in words if not re.fullmatch(self.drops, word)]
        kept += [word for header in self.headers.split() for word in ("-include", header)]
        return kept + (["-Xcompiler=" * is_nvcc + self.host_flag] if self.host_flag else [])


CURES = (
    CompilerCure(
        r"error.*\b(u?int(\d+|ptr|max|_\w+)_t|U?INT\w+_(MAX|MIN|C)|SIZE_MAX)\b|header .<cstdint>",
        "Included <cstdint>, which older compilers brought in unasked",
        headers="cstdint",
    ),
    CompilerCure(
        r"not a member of .std|namespace .std. (has no member|does not name)|is defined in header|incomplete type",
        "Included common standard headers, which older compilers brought in unasked",
        headers=_COMMON_HEADERS,
    ),
    CompilerCure(r"error.*char8_t", "Kept u8 strings as char, as before C++20", host_flag="-fno-char8_t"),
    CompilerCure(
        r"\[-Werror", "Let a newer compiler's warnings pass", host_flag="-Wno-error", drops=r"(-Xcompiler=)?-Werror=.*"
    ),
)
# These two are not flags to add: the shim leaves out one of its own corrections.
OWN_STANDARD = CompilerCure(r"error", "")
OWN_GPUS = CompilerCure(r"error|fatal", "")
