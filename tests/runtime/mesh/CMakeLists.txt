add_executable(mesh_rank rank_main.cpp)
target_link_libraries(mesh_rank PRIVATE shardwire::shardwire)
shardwire_test_options(mesh_rank)

shardwire_add_test_program(mesh_test
  SOURCES caf_actors_test.cpp calls_test.cpp launch_test.cpp parts_test.cpp supervision_test.cpp
  LIBRARIES sync_cast)
target_compile_definitions(mesh_test PRIVATE SHARDWIRE_TEST_RANK="$<TARGET_FILE:mesh_rank>"
                                             SHARDWIRE_TEST_PROGRAM="$<TARGET_FILE:shardwire>")
add_dependencies(mesh_test mesh_rank shardwire)
