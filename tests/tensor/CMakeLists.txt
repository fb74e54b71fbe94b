shardwire_add_test_program(tensor_test
  SOURCES checkpoint_test.cpp convert_test.cpp digest_test.cpp layout_test.cpp planner_test.cpp
          quantised_test.cpp rank_folder_test.cpp shorthand_test.cpp table_plan_test.cpp
          transforms_test.cpp view_test.cpp config_json_test.cpp
  LIBRARIES shardwire::tensor hwy::hwy)
