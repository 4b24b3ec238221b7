# The host port: tilewise::cpu.
find_package(Threads REQUIRED)

function(tilewise_cpu_settings target)
  target_include_directories(${target} PRIVATE . include)
  # The kernels fuse a multiply and an add only where they say so, and rely on infinities and NaN. They are optimised
  # even in a parent project that names no build type, and gain nothing from -O3 but compile time.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -fno-fast-math -ffp-contract=off $<$<NOT:$<CONFIG:Debug>>:-O2>)
  set_target_properties(${target} PROPERTIES
    CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

add_library(tilewise_cpu
  common/argument.cpp common/validate.cpp
  cpu/api.cpp cpu/gradients.cpp cpu/machine.cpp cpu/merge.cpp cpu/normalisers.cpp cpu/paths.cpp
  cpu/plain.cpp cpu/threads.cpp)
set_source_files_properties(cpu/merge.cpp PROPERTIES COMPILE_OPTIONS -ftree-vectorize)  # it joins split keys
add_library(tilewise::cpu ALIAS tilewise_cpu)
tilewise_cpu_settings(tilewise_cpu)
set_target_properties(tilewise_cpu PROPERTIES EXPORT_NAME cpu)
target_include_directories(tilewise_cpu PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(tilewise_cpu PRIVATE Threads::Threads)

if(BUILD_SHARED_LIBS AND NOT APPLE)
  # Hidden visibility does not cover the standard library's templates. The pool's threads outlive any dlclose.
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: tilewise_cpu_*; tilewise_merge_block; tilewise_version; local: *; };\n")
  target_link_options(tilewise_cpu PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map" "LINKER:-z,nodelete")
elseif(NOT BUILD_SHARED_LIBS)
  # A project in plain C links with the C compiler, which does not know the C++ run-time library.
  set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
  list(FILTER runtime INCLUDE REGEX "c\\+\\+|^m$")
  list(TRANSFORM runtime REPLACE ".+" "$<$<LINK_LANGUAGE:C>:\\0>")
  target_link_libraries(tilewise_cpu INTERFACE ${runtime})
endif()

# Compiles the SIMD kernels for one target: its instruction set, its arithmetic, and then the compiler flags they need.
function(tilewise_add_kernels target isa arithmetic)
  set(objects tilewise_cpu_${target})
  string(TOLOWER ${arithmetic} header)
  add_library(${objects} OBJECT cpu/simd/kernels.cpp)
  tilewise_cpu_settings(${objects})
  target_compile_options(${objects} PRIVATE ${ARGN})
  target_compile_definitions(${objects} PRIVATE
    TILEWISE_TARGET=${target} TILEWISE_ISA_HEADER="cpu/simd/isa_${isa}.h"
    TILEWISE_ARITHMETIC=${arithmetic}Arithmetic TILEWISE_ARITHMETIC_HEADER="cpu/simd/arithmetic_${header}.h")
  target_sources(tilewise_cpu PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

# Asks the compiler, as the sources do: CMAKE_SYSTEM_PROCESSOR can differ from what it makes code for.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TILEWISE_X86_64)
check_cxx_symbol_exists(__aarch64__ "" TILEWISE_AARCH64)

tilewise_add_kernels(portable portable Float32)
if(TILEWISE_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  tilewise_add_kernels(avx2 avx2 Float32 ${avx2})
  tilewise_add_kernels(avx512 avx512 Float32 ${avx512})
  tilewise_add_kernels(avx512bf16 avx512 Bfloat16 ${avx512} -mavx512bf16)
  tilewise_add_kernels(amx avx512 Amx ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
elseif(TILEWISE_AARCH64)
  tilewise_add_kernels(neon neon Float32)
endif()
