#pragma once

#include <cstdlib>
#include <string>

namespace shardwire::test {

/// Sets an environment variable, and unsets it again.
class scoped_variable {
public:
  scoped_variable(const char* name, const std::string& value) : name_(name) {
    ::setenv(name, value.c_str(), 1);
  }
  scoped_variable(const scoped_variable&) = delete;
  scoped_variable& operator=(const scoped_variable&) = delete;
  ~scoped_variable() { ::unsetenv(name_); }

private:
  const char* name_;
};

} // namespace shardwire::test
