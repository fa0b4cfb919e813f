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

#ifndef KILN_SUPPORT
#define KILN_SUPPORT $support
#elif KILN_SUPPORT != $support
#error "models in one C file share their support code: export them for one target, with one version of onnxkiln"
#endif

/* The private names, kept apart from those of other models in the same file. */
$renamings
$source
$endings#endif
