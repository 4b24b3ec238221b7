# The native tests. They need no Python, and are not installed.
foreach(name api threads vectors)
  add_executable(tilewise_test_${name} test_${name}.cpp)
  target_include_directories(tilewise_test_${name} PRIVATE ..)
  target_compile_features(tilewise_test_${name} PRIVATE cxx_std_17)
  target_compile_options(tilewise_test_${name} PRIVATE -Wall -Wextra $<$<NOT:$<CONFIG:Debug>>:-O1>)
  target_link_libraries(tilewise_test_${name} PRIVATE tilewise::cpu)
endforeach()
find_package(Threads REQUIRED)
target_link_libraries(tilewise_test_threads PRIVATE Threads::Threads)

# It passes by compiling.
add_library(tilewise_test_layout OBJECT test_layout.c)
set_target_properties(tilewise_test_layout PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)
target_compile_options(tilewise_test_layout PRIVATE -Wall -Wextra -pedantic-errors)
target_link_libraries(tilewise_test_layout PRIVATE tilewise::cpu)

add_test(NAME api COMMAND tilewise_test_api)
add_test(NAME threads COMMAND tilewise_test_threads)

foreach(path plain portable avx2 avx512 avx512bf16 neon)
  add_test(NAME vectors-${path} COMMAND tilewise_test_vectors "${PROJECT_SOURCE_DIR}/vectors" cpu:${path})
  set_tests_properties(vectors-${path} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
add_test(NAME vectors-avx512bf16-no-amx COMMAND tilewise_test_vectors "${PROJECT_SOURCE_DIR}/vectors" cpu:avx512bf16)
set_tests_properties(vectors-avx512bf16-no-amx PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT TILEWISE_NO_AMX=1)
