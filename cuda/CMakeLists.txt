# The CUDA port: tilewise::cuda.
set(TILEWISE_CUDA_ARCHITECTURES "80;90" CACHE STRING
    "Compute capabilities that get machine code for the mma.sync kernels; other GPUs compile their PTX when loading")

enable_language(CUDA)
find_package(Threads REQUIRED)

get_filename_component(host_dir "${CMAKE_CURRENT_SOURCE_DIR}/../cpp" ABSOLUTE)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" src/*.cu)

set(architectures ${TILEWISE_CUDA_ARCHITECTURES})
if(NOT architectures MATCHES "^[0-9]+(;[0-9]+)*$")
  message(FATAL_ERROR "TILEWISE_CUDA_ARCHITECTURES is '${architectures}'; it must be a list of numbers such as 80;90")
endif()
list(SORT architectures COMPARE NATURAL)
list(GET architectures 0 oldest)
if(oldest LESS 80)
  message(FATAL_ERROR "TILEWISE_CUDA_ARCHITECTURES holds ${oldest}; tilewise needs 80 or later")
endif()

# Most files are the same PTX on every GPU, so the front end runs once. Decoding uses instructions of 9.0 if it can,
# so it keeps the PTX of every architecture: a GPU can load only what is no newer than itself.
set(shared_ptx "-gencode=arch=compute_${oldest},code=compute_${oldest}")
set(own_ptx "")
foreach(architecture IN LISTS architectures)
  list(APPEND shared_ptx "-gencode=arch=compute_${oldest},code=sm_${architecture}")
  list(APPEND own_ptx "-gencode=arch=compute_${architecture},code=sm_${architecture}"
                      "-gencode=arch=compute_${architecture},code=compute_${architecture}")
endforeach()

foreach(source IN LISTS kernel_sources)
  if(source MATCHES "sm90")
    set(options "-gencode=arch=compute_90a,code=sm_90a")
  elseif(source MATCHES "^src/decode/")
    set(options ${own_ptx})
  else()
    set(options ${shared_ptx})
  endif()
  set_source_files_properties("${source}" PROPERTIES COMPILE_OPTIONS "${options}")
endforeach()

add_library(tilewise_cuda ${kernel_sources} "${host_dir}/common/argument.cpp" "${host_dir}/common/validate.cpp")
add_library(tilewise::cuda ALIAS tilewise_cuda)
set_target_properties(tilewise_cuda PROPERTIES
  EXPORT_NAME cuda
  POSITION_INDEPENDENT_CODE ON
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden
  CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  CUDA_ARCHITECTURES OFF
  CUDA_RUNTIME_LIBRARY None)
# With the compiler that the kernels are tuned for, wgmma that ptxas had to serialise is an error.
if(CMAKE_CUDA_COMPILER_VERSION MATCHES "^13\\.0\\.")
  set_property(TARGET tilewise_cuda PROPERTY CUDA_COMPILER_LAUNCHER
               sh "${CMAKE_CURRENT_SOURCE_DIR}/refuse_serialised.sh" ${CMAKE_CUDA_COMPILER_LAUNCHER})
endif()
target_compile_options(tilewise_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
target_include_directories(tilewise_cuda
  PUBLIC "$<BUILD_INTERFACE:${host_dir}/include>" "$<INSTALL_INTERFACE:include>"
  PRIVATE "${host_dir}" src)

# Naming the runtime, rather than leaving it to the CUDA language, lets a project in plain C or C++ link this target.
find_package(CUDAToolkit REQUIRED)
target_link_libraries(tilewise_cuda PRIVATE CUDA::cudart_static)

if(BUILD_SHARED_LIBS)
  # Hidden visibility does not cover the runtime or the standard library's templates.
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: tilewise_cuda_*; local: *; };\n")
  target_link_options(tilewise_cuda PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")
endif()
