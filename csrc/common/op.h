// Calls an op with arguments taken, in order, from a binding's reader.
#pragma once

#include <tuple>
#include <type_traits>

namespace backend_plugin {

// Selects the overload of `reader.read` that yields a T.
template <typename T>
struct As {};

template <auto kFunction>
struct Op {
  template <typename Reader>
  static void call(Reader& reader) {
    call(reader, kFunction);
  }

 private:
  template <typename Reader, typename... Arguments>
  static void call(Reader& reader, void (*function)(Arguments...)) {
    // Braces fix the order of evaluation, which a plain call would leave open.
    const std::tuple<std::decay_t<Arguments>...> arguments{
        reader.read(As<std::decay_t<Arguments>>{})...};
    std::apply(function, arguments);
  }
};

}  // namespace backend_plugin
