# Sets `result` to the C++ sources in those subfolders of the current one.
function(shardwire_find_sources result)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB found CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Compiles a target's sources in groups, as a unity build. Most of the time that one source takes
# goes into headers and templates that its neighbours use too, and a group pays for those once.
# A group is some whole folders or an even share of one, so a new source moves few others.
function(shardwire_group_sources target)
  set(largest_group 24)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SHARDWIRE_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  list(REMOVE_DUPLICATES sources)
  set(folders "")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "in_${folder}" folder)
    list(APPEND folders ${folder})
    list(APPEND ${folder} ${source})
  endforeach()
  list(REMOVE_DUPLICATES folders)
  list(SORT folders)
  set(filled ${largest_group})
  foreach(folder IN LISTS folders)
    list(LENGTH ${folder} count)
    math(EXPR filled "${filled} + ${count}")
    if(filled GREATER largest_group)
      set(first_folder ${folder})
      set(filled ${count})
    endif()
    math(EXPR shares "(${count} + ${largest_group} - 1) / ${largest_group}")
    set(index 0)
    foreach(source IN LISTS ${folder})
      math(EXPR share "${index} * ${shares} / ${count}")
      math(EXPR index "${index} + 1")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${first_folder}_${share})
      cmake_path(ABSOLUTE_PATH source NORMALIZE OUTPUT_VARIABLE path)
      cmake_path(RELATIVE_PATH path BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
      if(path IN_LIST SHARDWIRE_EDITED_SOURCES)
        set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
      endif()
    endforeach()
  endforeach()
endfunction()

# Applies the project's warnings, sanitizers and grouping to a target.
function(shardwire_compile_options target)
  # The target may gain more sources before its folder's end.
  cmake_language(EVAL CODE "cmake_language(DEFER CALL shardwire_group_sources ${target})")
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wno-missing-field-initializers
                                           $<$<BOOL:${SHARDWIRE_WERROR}>:-Werror>)
  # GCC takes a source in a group for a header, where types in unnamed namespaces would be a fault.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  # From version 13, GCC takes a reference to a member for dangling if its key was a temporary.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    target_compile_options(${target} PRIVATE -Wno-dangling-reference)
  endif()
  # Clang reports that libstdc++ 12's own std::stable_sort calls a deprecated function.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
  # The linker drops whole sections only, so each function needs one of its own.
  target_compile_options(${target} PRIVATE -ffunction-sections -fdata-sections)
  target_link_options(${target} PRIVATE LINKER:--gc-sections)
  if(SHARDWIRE_SANITIZE)
    # CAF 0.17 binds a null reference when it spawns an actor, and Asio has fences that TSan ignores.
    target_compile_options(${target} PRIVATE -fsanitize=${SHARDWIRE_SANITIZE} -fno-sanitize=null
                                             -fno-sanitize-recover=all -fno-omit-frame-pointer
                                             $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
    target_link_options(${target} PUBLIC -fsanitize=${SHARDWIRE_SANITIZE})
  endif()
endfunction()

# For a target that passes messages and leaves the loops over bytes to the layers below. Its time
# goes into system calls and allocations, so -O2 would lengthen the build and gain little.
function(shardwire_optimise_lightly target)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  # At -O1, GCC 12 takes an optional that has been moved from for uninitialised.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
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
