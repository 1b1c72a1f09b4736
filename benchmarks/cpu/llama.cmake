# llama-cpp-python forces this on in the cache. It is half of the files to compile, and nothing loads them.
set(LLAMA_BUILD_COMMON OFF)
