# Applies the project's warnings and sanitizers to a target.
function(shardwire_compile_options target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wno-missing-field-initializers
                                           $<$<BOOL:${SHARDWIRE_WERROR}>:-Werror>)
  if(SHARDWIRE_SANITIZE)
    # CAF 0.17 binds a null reference when it spawns an actor, and Asio has fences that TSan ignores.
    target_compile_options(${target} PRIVATE -fsanitize=${SHARDWIRE_SANITIZE} -fno-sanitize=null
                                             -fno-sanitize-recover=all -fno-omit-frame-pointer
                                             $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
    target_link_options(${target} PUBLIC -fsanitize=${SHARDWIRE_SANITIZE})
  endif()
endfunction()

# Makes the current folder the library shardwire::<layer>, included as "shardwire/<layer>/...".
# Each layer has an include root of its own, so it cannot include a layer that it does not link.
function(shardwire_add_layer layer)
  set(root ${PROJECT_BINARY_DIR}/include/${layer})
  file(MAKE_DIRECTORY ${root}/shardwire)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/shardwire/${layer} SYMBOLIC)
  add_library(shardwire_${layer} STATIC ${ARGN})
  add_library(shardwire::${layer} ALIAS shardwire_${layer})
  target_include_directories(shardwire_${layer} PUBLIC $<BUILD_INTERFACE:${root}>)
  target_compile_features(shardwire_${layer} PUBLIC cxx_std_20)
  shardwire_compile_options(shardwire_${layer})
endfunction()

# Compiles text files into a target: `#include "<name>.inc"` is their content as a string literal.
# With JSON_LIST, the content is a JSON list with one entry per file.
function(shardwire_embed_text target name)
  cmake_parse_arguments(arg JSON_LIST "" FILES ${ARGN})
  set(text "")
  foreach(file IN LISTS arg_FILES)
    file(READ ${file} content)
    if(arg_JSON_LIST AND NOT text STREQUAL "")
      string(APPEND text ",")
    endif()
    string(APPEND text "${content}")
  endforeach()
  if(arg_JSON_LIST)
    set(text "[${text}]")
  endif()
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/embedded)
  file(CONFIGURE OUTPUT ${folder}/${name}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${arg_FILES})
  target_include_directories(${target} PRIVATE ${folder})
endfunction()
