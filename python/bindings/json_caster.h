// JSON values cross as Python's own dicts, lists and scalars. Strings may quote paths, and so have
// the file system's encoding.
#pragma once

#include <concepts>
#include <string>

#include "base/json.h"
#include "bindings.h"

namespace ripstop::python {

inline nb::object to_str(std::string_view text) {
  return nb::steal(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "surrogateescape"));
}

inline nb::object to_python(const json::value& value) {
  if (const json::object* object = value.if_object()) {
    nb::dict dict;
    for (const auto& item : *object) dict[to_str(item.key())] = to_python(item.value());
    return dict;
  }
  if (const json::array* array = value.if_array()) {
    nb::list list;
    for (const json::value& item : *array) list.append(to_python(item));
    return list;
  }
  if (value.is_string()) return to_str(value.get_string());
  if (value.is_bool()) return nb::bool_(value.get_bool());
  if (value.is_int64()) return nb::int_(value.get_int64());
  if (value.is_uint64()) return nb::int_(value.get_uint64());
  return value.is_double() ? nb::object(nb::float_(value.get_double())) : nb::none();
}

inline json::value to_json(nb::handle value) {
  if (value.is_none()) return nullptr;
  if (nb::isinstance<nb::bool_>(value)) return nb::cast<bool>(value);
  if (nb::isinstance<nb::int_>(value)) {
    std::int64_t number = 0;
    return nb::try_cast(value, number) ? json::value(number) : nb::cast<std::uint64_t>(value);
  }
  if (nb::isinstance<nb::str>(value)) {
    const nb::bytes bytes(value.attr("encode")("utf-8", "surrogateescape"));
    return json::string(bytes.c_str(), bytes.size());
  }
  if (nb::isinstance<nb::dict>(value)) {
    json::object object;
    for (const auto [key, item] : nb::borrow<nb::dict>(value)) {
      object[to_json(key).as_string()] = to_json(item);
    }
    return object;
  }
  if (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value)) {
    json::array array;
    for (const nb::handle item : value) array.push_back(to_json(item));
    return array;
  }
  return nb::cast<double>(value);
}

}  // namespace ripstop::python

namespace nanobind::detail {

template <class Json>
  requires std::same_as<Json, boost::json::object> || std::same_as<Json, boost::json::array>
struct type_caster<Json> {
  NB_TYPE_CASTER(Json, const_name("object"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    try {
      if constexpr (std::same_as<Json, boost::json::object>) {
        value = ripstop::python::to_json(source).as_object();
      } else {
        value = ripstop::python::to_json(source).as_array();
      }
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  static handle from_cpp(const Json& source, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    try {
      return ripstop::python::to_python(boost::json::value(source)).release();
    } catch (const std::exception&) {
      return {};
    }
  }
};

}  // namespace nanobind::detail
