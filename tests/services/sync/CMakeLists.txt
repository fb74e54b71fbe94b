add_library(sync_cast STATIC cast.cpp remote.cpp start_node.cpp)
target_link_libraries(sync_cast PUBLIC shardwire::shardwire test_agent)
target_compile_definitions(sync_cast PRIVATE SHARDWIRE_TEST_PEER="${PROJECT_BINARY_DIR}/tests/bin/sync_peer")
shardwire_test_options(sync_cast)
# The stress test fills and checks tensors in a tight loop.
set_source_files_properties(cast.cpp PROPERTIES COMPILE_OPTIONS -O2)

add_executable(sync_peer peer_main.cpp)
target_link_libraries(sync_peer PRIVATE sync_cast)
shardwire_test_options(sync_peer)

shardwire_add_test_program(sync_test
  SOURCES economy_test.cpp failover_test.cpp faults_test.cpp groups_test.cpp mapping_test.cpp
    overflow_test.cpp proofs_test.cpp remap_test.cpp rules_test.cpp runs_test.cpp
    stream_test.cpp swarm_test.cpp transforms_test.cpp trainer_slips_test.cpp versions_test.cpp
  LIBRARIES fake_verbs sync_cast)
shardwire_add_test_program(sync_stress_test SOURCES stress_test.cpp LIBRARIES sync_cast)
shardwire_add_test_program(checkpoint_source_test SOURCES checkpoint_source_test.cpp
  LIBRARIES sync_cast)
add_dependencies(sync_test sync_peer)
add_dependencies(sync_stress_test sync_peer)
