# The Python package once more, in build/tests/unguarded, with a protection switched off.
set(word _ZNK9shardwire16generation_table4wordEj)
set(give_back _ZN9shardwire16generation_table9give_backEj)
add_library(unguarded MODULE unguarded.cpp $<TARGET_OBJECTS:shardwire_python>)
target_compile_definitions(unguarded PRIVATE WORD="${word}" GIVE_BACK="${give_back}")
target_link_libraries(unguarded PRIVATE $<TARGET_PROPERTY:shardwire_python,LINK_LIBRARIES>)
target_link_options(unguarded PRIVATE LINKER:--wrap=${word},--wrap=${give_back},--exclude-libs,ALL)
shardwire_compile_options(unguarded)
shardwire_stage_python_package(unguarded ${PROJECT_BINARY_DIR}/tests/unguarded)
