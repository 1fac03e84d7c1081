/* Arithmetic on long double, which Rust lacks. long_double.rs is the only caller. */

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

_Static_assert(sizeof(long double) == 16 && _Alignof(long double) <= 16, "long double must take 16 bytes");

void portcullis_long_double_add(long double *left, const long double *right) { *left += *right; }

void portcullis_long_double_subtract(long double *left, const long double *right) { *left -= *right; }

void portcullis_long_double_multiply(long double *left, const long double *right) { *left *= *right; }

/* -1, 0 or 1, or 2 if either is not a number. */
int portcullis_long_double_compare(const long double *left, const long double *right)
{
    return *left < *right ? -1 : *left == *right ? 0 : *left > *right ? 1 : 2;
}

/* The minimum or the maximum, by the rules in float.rs. x87's format fills 10 bytes, and the rest are cleared. */
void portcullis_long_double_extreme(long double *left, const long double *right, bool larger)
{
    enum { FILLED = LDBL_MANT_DIG == 64 ? 10 : 16 };
    static const long double not_a_number = NAN;
    bool left_is_larger = *left == *right ? !signbit(*left) : *left > *right;
    memmove(left, isunordered(*left, *right) ? &not_a_number : left_is_larger == larger ? left : right, FILLED);
    memset((char *)left + FILLED, 0, sizeof *left - FILLED);
}
