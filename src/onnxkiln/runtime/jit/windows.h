/* Included first on Windows, where a library is linked straight to the system's C library. MinGW's headers
   leave these few things to a static library of their own, which would take a minute to build. */

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#undef isfinite
#undef isinf
#undef isnan
#undef signbit
#define isfinite __builtin_isfinite
#define isinf __builtin_isinf
#define isnan __builtin_isnan
#define signbit __builtin_signbit

static inline int kiln_snprintf(char *text, size_t size, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int length = __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, size, format, NULL, arguments);
  va_end(arguments);
  return length;
}
#define snprintf kiln_snprintf
