find_package(OpenSSL REQUIRED COMPONENTS Crypto)
# Only their headers: libibverbs is loaded at run time, and xxHash is inlined.
find_path(VERBS_INCLUDE_DIR infiniband/verbs.h REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

shardwire_add_layer(transport
  backend.cpp
  batch.cpp
  buffer_table.cpp
  engine.cpp
  future.cpp
  handle.cpp
  operation.cpp
  parallel_copy.cpp
  peer.cpp
  registration.cpp
  router.cpp
  segment_map.cpp
  service.cpp
  settings.cpp
  transfer.cpp
  write_grants.cpp
  local/local_backend.cpp
  net/control_connection.cpp
  net/event_loop.cpp
  net/gateway.cpp
  net/handshake.cpp
  net/sockets.cpp
  net/token.cpp
  shm/peer_process.cpp
  shm/shareable.cpp
  shm/shareable_segment.cpp
  shm/shm_backend.cpp
  shm/shm_channel.cpp
  tcp/frame.cpp
  tcp/tcp_backend.cpp
  tcp/tcp_channel.cpp
  verbs/queue_pair.cpp
  verbs/rail.cpp
  verbs/send_queue.cpp
  verbs/verbs_api.cpp
  verbs/verbs_backend.cpp
  verbs/verbs_channel.cpp
  verbs/verbs_job.cpp)
target_include_directories(shardwire_transport SYSTEM
  PRIVATE ${VERBS_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_link_libraries(shardwire_transport
  PUBLIC shardwire::tensor Threads::Threads
  PRIVATE Boost::headers OpenSSL::Crypto ${CMAKE_DL_LIBS})
