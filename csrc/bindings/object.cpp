#include "bindings/object.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

namespace seamline {

namespace nb = nanobind;

Object::Object(_object* borrowed) : object_(borrowed) { Py_INCREF(object_); }
Object::~Object() { Py_DECREF(object_); }

bool Object::is_none() const { return nb::handle(object_).is_none(); }
int64_t Object::len() const { return nb::len(object_); }
Object Object::attr(const char* name) const { return nb::getattr(object_, name); }
Object Object::call_method(const char* name) const { return nb::handle(object_).attr(name)(); }

std::vector<Object> Object::items() const {
  std::vector<Object> items;
  for (nb::handle item : nb::handle(object_)) items.emplace_back(item);
  return items;
}

template <typename T>
T Object::as() const {
  return nb::cast<T>(nb::handle(object_));
}

template bool Object::as() const;
template int32_t Object::as() const;
template int64_t Object::as() const;
template uintptr_t Object::as() const;
template float Object::as() const;
template double Object::as() const;
template std::string Object::as() const;
template std::pair<float, float> Object::as() const;
template std::vector<int64_t> Object::as() const;

}  // namespace seamline
