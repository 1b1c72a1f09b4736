"""What a project that uses CMake needs beyond the compilers."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from build_tools.descriptions.target import Architecture
from build_tools.making.extension.shim.run import CMAKE_VARIABLE
from build_tools.support.files import write_text

# CMake rewrites a library's search path as it installs, and fails if the one that it linked with is not there. The
# shims leave out paths into the build's folders, so each target is linked with its final one, whatever it says itself.
_TOOLCHAIN = f"""\
set(ENV{{{CMAKE_VARIABLE}}} 1)
function(pinion_settle folder)
  get_property(targets DIRECTORY "${{folder}}" PROPERTY BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_property(kind TARGET ${{target}} PROPERTY TYPE)
    if(kind MATCHES "SHARED|MODULE|EXECUTABLE")
      get_property(own TARGET ${{target}} PROPERTY BUILD_RPATH)
      set_property(TARGET ${{target}} APPEND PROPERTY INSTALL_RPATH ${{own}})
      set_property(TARGET ${{target}} PROPERTY BUILD_WITH_INSTALL_RPATH ON)
    endif()
    get_property(gpus TARGET ${{target}} PROPERTY CUDA_ARCHITECTURES)
    if(gpus STREQUAL "native")
      set_property(TARGET ${{target}} PROPERTY CUDA_ARCHITECTURES $ENV{{CUDAARCHS}})
    endif()
  endforeach()
  get_property(folders DIRECTORY "${{folder}}" PROPERTY SUBDIRECTORIES)
  foreach(each IN LISTS folders)
    pinion_settle("${{each}}")
  endforeach()
endfunction()
get_property(pinion_is_trial GLOBAL PROPERTY IN_TRY_COMPILE)
get_property(pinion_is_deferred GLOBAL PROPERTY PINION_IS_DEFERRED)
if(NOT pinion_is_trial AND NOT pinion_is_deferred)
  set_property(GLOBAL PROPERTY PINION_IS_DEFERRED ON)
  cmake_language(DEFER DIRECTORY "${{CMAKE_SOURCE_DIR}}" CALL pinion_settle "${{CMAKE_SOURCE_DIR}}")
endif()
"""


def undeclared_cmake(project: Path, specs: Iterable[str]) -> list[str]:
    """Many projects take cmake for granted. One of the machine's own would have no hash."""
    specs = list(specs)
    is_used = re.search(r"""["']cmake["' ]""", _setup_text(project)) or any(
        re.match(r"(?i)scikit.build", s) for s in specs
    )
    return ["cmake"] if is_used and not any(re.match(r"(?i)cmake(?![\w.-])", spec) for spec in specs) else []


def cmake_variables(root: Path, project: Path, architectures: Sequence[Architecture], jobs: int) -> dict[str, str]:
    write_text(root / "toolchain.cmake", _TOOLCHAIN)
    variables = {
        "CMAKE_TOOLCHAIN_FILE": str(root / "toolchain.cmake"),
        "CMAKE_PREFIX_PATH": str(root / "torch/torch/share/cmake"),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs),
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 would refuse a project that names an older one.
    }
    if not re.search(r"""["']make["' ]""", _setup_text(project)):
        variables["CMAKE_GENERATOR"] = "Ninja"  # The machine may have no make.
    if architectures:
        variables["CUDAARCHS"] = ";".join(f"{each.code}-real" for each in architectures)
    return variables


def _setup_text(project: Path) -> str:
    return (project / "setup.py").read_text(errors="replace") if (project / "setup.py").is_file() else ""
