# The program that `shardwire bench` runs.
shardwire_find_sources(sources .)
add_executable(shardwire-bench ${sources})
target_link_libraries(shardwire-bench PRIVATE shardwire_cli)
shardwire_compile_options(shardwire-bench)
# What it times is in the libraries.
target_compile_options(shardwire-bench PRIVATE $<$<CONFIG:Release>:-Og>)
shardwire_embed_text(shardwire-bench gloo_reshard FILES ${PROJECT_SOURCE_DIR}/bench/gloo_reshard.py)
shardwire_embed_text(shardwire-bench gloo_tables FILES ${PROJECT_SOURCE_DIR}/bench/gloo_tables.py)
if(SHARDWIRE_CUDA_ROOT)
  set_source_files_properties(gpu_baseline.cpp PROPERTIES COMPILE_DEFINITIONS SHARDWIRE_WITH_CUDA=1
    COMPILE_OPTIONS "-isystem;${SHARDWIRE_CUDA_ROOT}/include")
endif()
