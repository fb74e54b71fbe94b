shardwire_add_test_program(tensor_test
  SOURCES view_test.cpp
  LIBRARIES shardwire::tensor nlohmann_json::nlohmann_json)
