import pytest

from build_tools.native.jobs import ran_out_of_memory


@pytest.mark.parametrize(
    "line",
    [
        "g++: fatal error: Killed signal terminated program cc1plus",
        "collect2: fatal error: ld terminated with signal 9 [Killed]",
        "nvcc error   : 'cicc' died due to signal 9 (Kill signal)",
        "clang++: error: unable to execute command: Killed",
        "Killed",
        "sh: line 1:  1234 Killed                  ptxas -arch=sm_90 a.ptx",
        "FAILED: [code=137] a.o",
        "lto1: out of memory allocating 65536 bytes after a total of 1 bytes",
        "virtual memory exhausted: Cannot allocate memory",
        "ld: a.o: error adding symbols: memory exhausted",
        "LLVM ERROR: out of memory",
        "ptxas fatal   : Memory allocation failure",
        "terminate called after throwing an instance of 'std::bad_alloc'",
        "MemoryError",
    ],
)
def test_a_lack_of_memory_is_known_in_each_tools_words(line):
    assert ran_out_of_memory(f"a.cpp:1:1: warning: unused\n{line}\ncompilation terminated.\n")


@pytest.mark.parametrize(
    "line",
    [
        '    7 |   puts("LLVM ERROR: out of memory");',
        "a.cpp:3:2: error: #error out of memory",
        "a.cpp:3:9: error: 'PyExc_MemoryError' was not declared in this scope",
        "a.cpp: In function 'void Killed()':",
        "nvcc error   : 'cicc' died due to signal 11 (Invalid memory reference)",
    ],
)
def test_other_failures_are_not_taken_for_it(line):
    assert not ran_out_of_memory(f"{line}\n")
