find_package(CAF REQUIRED)

shardwire_add_layer(actors
  advertisement.cpp
  await.cpp
  buffer_actor.cpp
  links.cpp
  publisher.cpp
  publisher_handle.cpp
  registration_actor.cpp
  stand_in.cpp
  store.cpp
  store/client.cpp
  store/contents.cpp
  store/directory.cpp
  store/getting.cpp
  store/protocol.cpp
  store/putting.cpp
  store/shelf.cpp
  store/switchboard.cpp
  store/uploads.cpp
  store_volume.cpp
  subscriber.cpp
  sync/actor_host.cpp
  sync/agreement.cpp
  sync/attempt.cpp
  sync/destination.cpp
  sync/fetch.cpp
  sync/holdings.cpp
  sync/lease_table.cpp
  sync/lender.cpp
  sync/operations.cpp
  sync/packer.cpp
  sync/protocol.cpp
  sync/publishing.cpp
  sync/reading.cpp
  sync/relay_search.cpp
  sync/relay_tree.cpp
  sync/restart_rule.cpp
  sync/ring_reader.cpp
  sync/share.cpp
  sync/source.cpp
  sync/source_set.cpp
  sync/staging.cpp
  sync/stock.cpp
  sync/subscribing.cpp
  table_set.cpp
  tables/assembly.cpp
  tables/ballot.cpp
  tables/device_room.cpp
  tables/migration.cpp
  tables/resharder.cpp
  tables/round_counter.cpp
  tables/shard_keeper.cpp
  tables/sitting.cpp)
target_compile_definitions(shardwire_actors PUBLIC SHARDWIRE_FIRST_TYPE_ID=${SHARDWIRE_FIRST_TYPE_ID})
target_link_libraries(shardwire_actors PUBLIC shardwire::transport CAF::io)
if(SHARDWIRE_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Under sanitizers, GCC 12 takes the moved-from optionals in these headers for uninitialised.
  target_compile_options(shardwire_actors PUBLIC -Wno-maybe-uninitialized)
endif()
