// Boost.JSON is used header-only, which takes one translation unit for its definitions.
#include <boost/json/src.hpp>
