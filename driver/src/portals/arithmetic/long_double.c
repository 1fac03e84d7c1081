/* Arithmetic on long double, which Rust lacks. long_double.rs is the only caller. */

_Static_assert(sizeof(long double) == 16 && _Alignof(long double) <= 16, "long double must take 16 bytes");

void portcullis_long_double_add(long double *left, const long double *right) { *left += *right; }

void portcullis_long_double_subtract(long double *left, const long double *right) { *left -= *right; }

void portcullis_long_double_multiply(long double *left, const long double *right) { *left *= *right; }

/* -1, 0 or 1, or 2 if either is not a number. */
int portcullis_long_double_compare(const long double *left, const long double *right)
{
    return *left < *right ? -1 : *left == *right ? 0 : *left > *right ? 1 : 2;
}
