find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(spdlog REQUIRED)
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
# Only its header: libibverbs is loaded at run time.
find_path(VERBS_INCLUDE_DIR infiniband/verbs.h REQUIRED)

shardwire_add_layer(transport
  atomics.cpp
  backend.cpp
  backend_registry.cpp
  background_copy.cpp
  batch.cpp
  buffer_table.cpp
  engine.cpp
  engine_core.cpp
  forks.cpp
  future.cpp
  gpu.cpp
  guard_table.cpp
  handle.cpp
  locality.cpp
  locate.cpp
  log.cpp
  operation.cpp
  operation_gpu.cpp
  parallel_copy.cpp
  peer.cpp
  router.cpp
  sealed.cpp
  service.cpp
  session_table.cpp
  settings.cpp
  shortcut.cpp
  transfer.cpp
  when_all.cpp
  write_grants.cpp
  cuda/allocation_scanner.cpp
  cuda/views.cpp
  local/local_backend.cpp
  memory/region_pool.cpp
  memory/registration.cpp
  memory/segment_map.cpp
  memory/span_index.cpp
  memory/survey.cpp
  net/control_connection.cpp
  net/event_loop.cpp
  net/gateway.cpp
  net/handshake.cpp
  net/sockets.cpp
  net/token.cpp
  shm/arena.cpp
  shm/arena_pool.cpp
  shm/gpu_imports.cpp
  shm/huge_pages.cpp
  shm/life_sign.cpp
  shm/peer_memory.cpp
  shm/peer_process.cpp
  shm/shareable.cpp
  shm/shareable_segment.cpp
  shm/shm_backend.cpp
  shm/shm_channel.cpp
  staging/borrower.cpp
  staging/chunks.cpp
  staging/lending.cpp
  staging/pipeline.cpp
  staging/slot_pool.cpp
  staging/staged_transfer.cpp
  tcp/frame.cpp
  tcp/hurried_line.cpp
  tcp/page_pipe.cpp
  tcp/tcp_backend.cpp
  tcp/tcp_channel.cpp
  tcp/tcp_stream.cpp
  verbs/gpu_registrar.cpp
  verbs/hurried_queue.cpp
  verbs/key_joiner.cpp
  verbs/pci_distance.cpp
  verbs/queue_pair.cpp
  verbs/rail.cpp
  verbs/rail_choice.cpp
  verbs/rail_events.cpp
  verbs/send_queue.cpp
  verbs/verbs_api.cpp
  verbs/verbs_backend.cpp
  verbs/verbs_channel.cpp
  verbs/verbs_job.cpp)
shardwire_embed_text(shardwire_transport settings FILES ${PROJECT_SOURCE_DIR}/config/settings.json)
target_include_directories(shardwire_transport SYSTEM
  PRIVATE ${HWLOC_INCLUDE_DIR} ${VERBS_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_link_libraries(shardwire_transport
  PUBLIC shardwire::tensor Threads::Threads
  PRIVATE Boost::headers OpenSSL::Crypto spdlog::spdlog ${HWLOC_LIBRARY} ${CMAKE_DL_LIBS})

if(NOT SHARDWIRE_CUDA_ROOT)
  target_sources(shardwire_transport PRIVATE cuda/absent.cpp)
  return()
endif()

# For lint alone.
add_library(shardwire_without_cuda OBJECT EXCLUDE_FROM_ALL cuda/absent.cpp)
target_link_libraries(shardwire_without_cuda PRIVATE shardwire_transport)

# Only the toolkit's header and compiler: libcuda is loaded at run time, and compiles the PTX.
set(kernels ${CMAKE_CURRENT_BINARY_DIR}/embedded/kernels.inc)
add_custom_command(OUTPUT ${kernels}
  COMMAND ${SHARDWIRE_CUDA_ROOT}/bin/nvcc -ptx -std=c++20 -arch=compute_75 --expt-relaxed-constexpr
          -ccbin ${CMAKE_CXX_COMPILER} -I${PROJECT_BINARY_DIR}/include/tensor
          -I${PROJECT_BINARY_DIR}/include/transport ${CMAKE_CURRENT_SOURCE_DIR}/cuda/kernels.cu
          -o kernels.ptx
  COMMAND ${CMAKE_COMMAND} -DINPUT=kernels.ptx -DOUTPUT=${kernels}
          -DPTXAS=${SHARDWIRE_CUDA_ROOT}/bin/ptxas -P ${PROJECT_SOURCE_DIR}/cmake/Kernels.cmake
  DEPENDS cuda/kernels.cu cuda/kernels.hpp ../tensor/copy_loop.hpp ../tensor/rounding.hpp
          ../cmake/Kernels.cmake)
add_custom_target(shardwire_kernels DEPENDS ${kernels})
add_dependencies(shardwire_transport shardwire_kernels)
set(with_toolkit cuda/driver.cpp cuda/memory.cpp cuda/pump.cpp cuda/sharing.cpp cuda/work.cpp)
target_sources(shardwire_transport PRIVATE ${with_toolkit})
set_source_files_properties(${with_toolkit} PROPERTIES
  COMPILE_OPTIONS "-isystem;${SHARDWIRE_CUDA_ROOT}/include")
