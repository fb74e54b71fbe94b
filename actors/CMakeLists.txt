find_package(CAF REQUIRED)

shardwire_add_layer(actors
  advertisement.cpp
  await.cpp
  buffer_actor.cpp
  links.cpp
  registration_actor.cpp
  stand_in.cpp)
target_compile_definitions(shardwire_actors PUBLIC SHARDWIRE_FIRST_TYPE_ID=${SHARDWIRE_FIRST_TYPE_ID})
target_link_libraries(shardwire_actors PUBLIC shardwire::transport CAF::io)
