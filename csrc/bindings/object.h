// A Python object, for code that is compiled without Python's headers.
#pragma once

#include <cstdint>
#include <vector>

struct _object;  // PyObject

namespace seamline {

// Owns a reference, so it may be made, copied and destroyed only under the GIL.
class Object {
 public:
  // From any of nanobind's handles.
  template <typename Handle>
    requires requires(const Handle& handle) { handle.ptr(); }
  Object(const Handle& handle) : Object(handle.ptr()) {}

  explicit Object(_object* borrowed);
  Object(const Object& other) : Object(other.object_) {}
  Object& operator=(const Object&) = delete;
  ~Object();

  _object* ptr() const { return object_; }

  bool is_none() const;
  int64_t len() const;
  std::vector<Object> items() const;  // of any iterable
  Object attr(const char* name) const;
  Object call_method(const char* name) const;

  // T is one of the types that object.cpp lists.
  template <typename T>
  T as() const;

  template <typename T>
  T field(const char* name) const {
    return attr(name).as<T>();
  }

 private:
  _object* object_;
};

}  // namespace seamline
