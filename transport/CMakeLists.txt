shardwire_find_sources(sources . buffers device engine executor local memory rdma shm staging tcp
                       verbs)
shardwire_add_layer(transport ${sources} cuda/allocation_scanner.cpp cuda/views.cpp)
# The chaos checker's own test has the linker replace calls into this file.
set_source_files_properties(buffers/generation_table.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(shardwire_transport SYSTEM
  PRIVATE ${HWLOC_INCLUDE_DIR} ${VERBS_INCLUDE_DIR})
target_link_libraries(shardwire_transport
  PUBLIC shardwire::tensor shardwire::net
  PRIVATE ${HWLOC_LIBRARY} ${CMAKE_DL_LIBS})

# Without libfabric's headers, the back end says that it was not built.
if(LIBFABRIC_INCLUDE_DIR)
  shardwire_find_sources(with_libfabric libfabric)
  list(REMOVE_ITEM with_libfabric libfabric/absent.cpp)
  target_sources(shardwire_transport PRIVATE ${with_libfabric})
  target_include_directories(shardwire_transport SYSTEM PRIVATE ${LIBFABRIC_INCLUDE_DIR})
  # For lint alone.
  add_library(shardwire_without_libfabric OBJECT EXCLUDE_FROM_ALL libfabric/absent.cpp)
  target_link_libraries(shardwire_without_libfabric PRIVATE shardwire_transport)
else()
  target_sources(shardwire_transport PRIVATE libfabric/absent.cpp)
endif()

if(NOT SHARDWIRE_CUDA_ROOT)
  target_sources(shardwire_transport PRIVATE cuda/absent.cpp)
  return()
endif()

# For lint alone.
add_library(shardwire_without_cuda OBJECT EXCLUDE_FROM_ALL cuda/absent.cpp)
target_link_libraries(shardwire_without_cuda PRIVATE shardwire_transport)

# Only the toolkit's header and compiler: libcuda is loaded at run time, and compiles the PTX.
# For PTX the host's compiler only preprocesses, so it may be newer than those that nvcc knows.
set(kernels ${CMAKE_CURRENT_BINARY_DIR}/embedded/kernels.inc)
add_custom_command(OUTPUT ${kernels}
  COMMAND ${SHARDWIRE_CUDA_ROOT}/bin/nvcc -ptx -std=c++20 -arch=compute_75 --expt-relaxed-constexpr
          -ccbin ${CMAKE_CXX_COMPILER} -allow-unsupported-compiler
          -I${PROJECT_BINARY_DIR}/include/tensor
          -I${PROJECT_BINARY_DIR}/include/transport ${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels.cu
          -o kernels.ptx
  COMMAND ${CMAKE_COMMAND} -DINPUT=kernels.ptx -DOUTPUT=${kernels}
          -DPTXAS=${SHARDWIRE_CUDA_ROOT}/bin/ptxas -P ${PROJECT_SOURCE_DIR}/cmake/Kernels.cmake
  DEPENDS cuda/kernels.cu cuda/kernels.hpp cuda/delta_kernel.hpp cuda/digest_kernel.hpp
          cuda/quantise_kernel.hpp ../tensor/kernels/copy_loop.hpp ../tensor/kernels/quantise_terms.hpp
          ../tensor/kernels/digest_terms.hpp ../tensor/kernels/rounding.hpp ../cmake/Kernels.cmake)
add_custom_target(shardwire_kernels DEPENDS ${kernels})
add_dependencies(shardwire_transport shardwire_kernels)
target_include_directories(shardwire_transport PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
shardwire_find_sources(with_toolkit cuda)
list(REMOVE_ITEM with_toolkit cuda/absent.cpp)
target_sources(shardwire_transport PRIVATE ${with_toolkit})
target_include_directories(shardwire_transport SYSTEM PRIVATE ${SHARDWIRE_CUDA_ROOT}/include)
