/* The operands' types, as the tensor cores' instructions spell them. */
#undef A_SIGN
#undef SIGNS
#if SIGNED1
#define A_SIGN ".s8"
#else
#define A_SIGN ".u8"
#endif
#if SIGNED2
#define SIGNS A_SIGN ".s8"
#else
#define SIGNS A_SIGN ".u8"
#endif
