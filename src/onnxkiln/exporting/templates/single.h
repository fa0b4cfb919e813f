/* The model "$name" in one file. Include it from C or C++ wherever the model is used. For $name.c below,
   read a C file of your own with these two lines:

     #define ${name}_IMPLEMENTATION
     #include "$name.h" */

$header
#if defined(__cplusplus) && __cplusplus >= 201703L
$wrapper#endif

#if defined(${name}_IMPLEMENTATION) && defined(__cplusplus)
#error "The implementation is C: define ${name}_IMPLEMENTATION in a .c file."
#elif defined(${name}_IMPLEMENTATION) && !defined(KILN_MODEL_${name}_C)
#define KILN_MODEL_${name}_C
$source#endif
