/* The packed formats. A row here, and the function unpack_<name> in kernels/packed/formats/, are
 * all that there is to one.
 *
 * An element is scale * (code - zero) - minimum. The columns are the fields of mw_format. */
#ifndef MW_FORMATS_TABLE_H
#define MW_FORMATS_TABLE_H

/* clang-format off */
#define MW_PACKED_FORMATS(f)                                                                       \
    /*           name    block bytes group bits zero */                                            \
    f(MW_Q8_0,   q8_0,    32,   34,   32,   8,  128)                                               \
    f(MW_Q4_0,   q4_0,    32,   18,   32,   4,    8)                                               \
    f(MW_Q5_0,   q5_0,    32,   22,   32,   5,   16)                                               \
    f(MW_Q5_1,   q5_1,    32,   24,   32,   5,    0)                                               \
    f(MW_Q2_K,   q2_k,   256,   84,   16,   2,    0)                                               \
    f(MW_Q3_K,   q3_k,   256,  110,   16,   3,    4)                                               \
    f(MW_Q4_K,   q4_k,   256,  144,   32,   4,    0)                                               \
    f(MW_Q5_K,   q5_k,   256,  176,   32,   5,    0)                                               \
    f(MW_Q6_K,   q6_k,   256,  210,   16,   6,   32)                                               \
    f(MW_IQ4_NL, iq4_nl,  32,   18,   32,   8,  128)                                               \
    f(MW_IQ4_XS, iq4_xs, 256,  136,   32,   8,  128)                                               \
    f(MW_MXFP4,  mxfp4,   32,   17,   32,   5,   16)                                               \
    f(MW_FP4,    fp4,      2,    1,   32,   5,   16, .has_scales = true)                           \
    f(MW_INT4,   int4,     2,    1,   32,   4,    8, .has_scales = true)                           \
    f(MW_FP8,    fp8,      1,    1,   16,   8,    0, .has_scales = true, .is_e4m3 = true)
/* clang-format on */

#endif
