/* Writes an error's text, with values spelt as Python spells them. */
#include <stdarg.h>

#define MAX_TEXT_BYTES 2048
#define MOST_LISTED 8
#define LONGEST_NAME 200

/* What does not fit is left out. */
typedef struct {
    size_t length;
    char bytes[MAX_TEXT_BYTES];
} Text;

static void put_char(Text *text, char c) {
    if (text->length + 1 < MAX_TEXT_BYTES) text->bytes[text->length++] = c;
    text->bytes[text->length] = 0;
}

static void put_text(Text *text, const char *more) {
    while (*more) put_char(text, *more++);
}

static void put_integer(Text *text, int64_t number) {
    char digits[20];
    int count = 0;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do digits[count++] = (char)('0' + rest % 10);
    while (rest /= 10);
    if (number < 0) put_char(text, '-');
    while (count) put_char(text, digits[--count]);
}

/* Control characters are shown instead of being obeyed. */
static void put_printable(Text *text, const char *name) {
    for (; *name; name++) {
        unsigned char c = (unsigned char)*name;
        if (c >= ' ' && c != 0x7F) {
            put_char(text, *name);
        } else if (c == '\n' || c == '\r' || c == '\t') {
            put_text(text, c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t");
        } else {
            put_text(text, "\\x");
            put_char(text, "0123456789abcdef"[c / 16]);
            put_char(text, "0123456789abcdef"[c % 16]);
        }
    }
}

static void put_shape(Text *text, const int64_t *shape, int rank) {
    put_char(text, '[');
    for (int axis = 0; axis < rank; axis++) {
        if (axis) put_text(text, ", ");
        put_integer(text, shape[axis]);
    }
    put_char(text, ']');
}

/* As `%.{digits}g`, for up to 15 digits. `whole_suffix` follows a whole number that has no exponent. */
static void put_float(Text *text, double x, int digits, const char *whole_suffix) {
    if (x != x) return put_text(text, "nan");
    if (__builtin_signbit(x)) put_char(text, '-');
    x = __builtin_fabs(x);
    if (__builtin_isinf(x)) return put_text(text, "inf");
    int exponent = 0;
    for (; x >= 1e22; exponent += 22) x /= 1e22;
    for (; x && x < 1; exponent -= 22) x *= 1e22;
    double power = 1;
    for (; x >= 10 * power; exponent++) power *= 10;
    int64_t unit = 1;
    for (int n = 1; n < digits; n++) unit *= 10;
    int64_t rest = (int64_t)(x / power * (double)unit + 0.5);
    if (rest >= 10 * unit) {
        rest /= 10;
        exponent++;
    }
    bool is_plain = exponent >= -4 && exponent < digits;
    int point = is_plain ? exponent : 0; /* The place of the last digit before it. */
    for (int place = point < 0 ? point : 0; place <= point || rest; place++) {
        if (place == point + 1) put_char(text, '.');
        put_char(text, (char)('0' + (place < 0 ? 0 : rest / unit)));
        if (place >= 0) rest = rest % unit * 10;
        if (place == point && point >= 0 && !rest && is_plain) put_text(text, whole_suffix);
    }
    if (is_plain) return;
    put_text(text, exponent < 0 ? "e-" : "e+");
    if (exponent > -10 && exponent < 10) put_char(text, '0');
    put_integer(text, exponent < 0 ? -exponent : exponent);
}

/* %s is text, %q a name in quotes, %d an int64_t, %t the shape of a FerruleTensor *, and %G bytes as GiB. */
static void put_values(Text *text, const char *format, va_list values) {
    for (; *format; format++) {
        if (*format != '%') {
            put_char(text, *format);
        } else if (*++format == 's') {
            put_printable(text, va_arg(values, const char *));
        } else if (*format == 'q') {
            put_char(text, '\'');
            put_printable(text, va_arg(values, const char *));
            put_char(text, '\'');
        } else if (*format == 'd') {
            put_integer(text, va_arg(values, int64_t));
        } else if (*format == 't') {
            const FerruleTensor *tensor = va_arg(values, const FerruleTensor *);
            put_shape(text, tensor->shape, tensor->rank);
        } else if (*format == 'G') {
            int64_t tenths = (int64_t)((double)va_arg(values, uint64_t) / (1 << 30) * 10 + 0.5);
            put_integer(text, tenths / 10);
            put_char(text, '.');
            put_integer(text, tenths % 10);
            put_text(text, " GiB");
        }
    }
}

static void put(Text *text, const char *format, ...) {
    va_list values;
    va_start(values, format);
    put_values(text, format, values);
    va_end(values);
}

/* Names in quotes, between commas. Start with a count of 0. */
static void list_name(Text *text, size_t *count, const char *name) {
    if (++*count <= MOST_LISTED) put(text, *count > 1 ? ", %q" : "%q", name);
}

static void end_list(Text *text, size_t count) {
    if (count == 0) put_text(text, "none");
    if (count > MOST_LISTED) put(text, " and %d more", (int64_t)(count - MOST_LISTED));
}

static void list_declared(Text *text, const FerruleInfo *declared, size_t declared_count) {
    size_t count = 0;
    for (size_t n = 0; n < declared_count; n++) list_name(text, &count, declared[n].name);
    end_list(text, count);
}

/* The longest common piece, and then what matches on each side of it, as in Python's difflib. */
static size_t matching_bytes(const char *a, size_t a_length, const char *b, size_t b_length) {
    size_t longest = 0, a_start = 0, b_start = 0;
    for (size_t i = 0; i < a_length; i++) {
        for (size_t j = 0; j < b_length; j++) {
            size_t length = 0;
            while (i + length < a_length && j + length < b_length && a[i + length] == b[j + length]) length++;
            if (length <= longest) continue;
            longest = length;
            a_start = i;
            b_start = j;
        }
    }
    if (!longest) return 0;
    size_t a_end = a_start + longest, b_end = b_start + longest;
    size_t after = matching_bytes(a + a_end, a_length - a_end, b + b_end, b_length - b_end);
    return matching_bytes(a, a_start, b, b_start) + longest + after;
}

static void suggest(Text *text, const char *name, const FerruleInfo *declared, size_t count) {
    const char *closest = NULL;
    double best = 0.6;
    size_t length = strlen(name);
    for (size_t n = 0; n < count && length <= LONGEST_NAME; n++) {
        const char *known = declared[n].name;
        size_t known_length = strlen(known);
        if (known_length > LONGEST_NAME) continue;
        double ratio = 2.0 * (double)matching_bytes(known, known_length, name, length) / (double)(known_length + length);
        if (ratio > best || (ratio == best && (!closest || strcmp(known, closest) > 0))) {
            best = ratio;
            closest = known;
        }
    }
    if (closest) put(text, " Did you mean %q?", closest);
}
