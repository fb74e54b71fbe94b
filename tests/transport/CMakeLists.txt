add_library(test_agent STATIC agent.cpp ../cuda/gpu_memory.cpp)
target_link_libraries(test_agent PUBLIC shardwire::transport GTest::gtest)
if(SHARDWIRE_CUDA_ROOT)
  target_include_directories(test_agent SYSTEM PUBLIC ${SHARDWIRE_CUDA_ROOT}/include)
  target_compile_definitions(test_agent PRIVATE SHARDWIRE_TEST_CUDA=1)
endif()
shardwire_test_options(test_agent)

add_executable(agent agent_main.cpp)
target_link_libraries(agent PRIVATE test_agent)
shardwire_test_options(agent)

add_library(fake_verbs STATIC fake_verbs/control.cpp fake_verbs/data_path.cpp fake_verbs/objects.cpp)
target_link_libraries(fake_verbs PUBLIC test_agent)
shardwire_test_options(fake_verbs)

shardwire_add_test_program(conformance_test
  SOURCES conformance_buffers.cpp conformance_bytes.cpp conformance_cases.cpp conformance_faults.cpp
          conformance_lifetimes.cpp conformance_segments.cpp conformance_small.cpp
  LIBRARIES fake_verbs test_agent)
# For lint alone.
add_library(conformance_outside OBJECT EXCLUDE_FROM_ALL conformance_outside.cpp)
target_compile_definitions(conformance_outside PRIVATE SHARDWIRE_TEST_TRANSPORT="tcp"
                                                       SHARDWIRE_TEST_ONE_SIDED=false)
target_link_libraries(conformance_outside PRIVATE test_agent)
shardwire_test_options(conformance_outside)

shardwire_add_test_program(registry_test SOURCES registry_test.cpp LIBRARIES shardwire::transport)
shardwire_add_test_program(transport_test
  SOURCES background_digest_test.cpp huge_pages_test.cpp remap_test.cpp
          engine_test.cpp libfabric_test.cpp poll_window_test.cpp released_test.cpp segment_map_test.cpp staging_pool_test.cpp
          tcp_streams_test.cpp verbs_fabrics_test.cpp verbs_test.cpp
  LIBRARIES fake_verbs test_agent)
shardwire_add_test_program(isolation_test VM_ONLY SOURCES isolation_test.cpp ../services/sync/remap_vm_test.cpp
  LIBRARIES sync_cast)
shardwire_add_test_program(rails_test VM_ONLY SOURCES rails_test.cpp LIBRARIES test_agent)
target_compile_definitions(rails_test PRIVATE SHARDWIRE_TEST_AGENT="$<TARGET_FILE:agent>")
foreach(program conformance_test isolation_test rails_test transport_test)
  add_dependencies(${program} agent)
endforeach()
