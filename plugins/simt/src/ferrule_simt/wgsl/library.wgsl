// What C has and WGSL lacks, or computes too roughly. Nothing here depends on the order of float operations, which a
// driver may change, and NaN is told by its bits. Each definition starts a line with `fn`.

fn same_f32(x: f32) -> f32 { return x; }
fn same_i32(x: i32) -> i32 { return x; }
fn same_u32(x: u32) -> u32 { return x; }

fn floordiv(a: i32, b: i32) -> i32 {
  let q = a / b;
  return select(q - i32((q * b != a) & ((a < 0) != (b < 0))), 0, b == 0);
}

// 64-bit integers. The low word comes first.

fn wide_of_i32(x: i32) -> vec2u { return vec2u(u32(x), u32(x >> 31u)); }
fn is_negative(x: vec2u) -> bool { return i32(x.y) < 0; }
fn less_uwide(a: vec2u, b: vec2u) -> bool { return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x)); }
fn less_wide(a: vec2u, b: vec2u) -> bool { return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x)); }
fn add_wide(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }
fn sub_wide(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn negated_if(is_due: bool, x: vec2u) -> vec2u { return select(x, sub_wide(vec2u(), x), is_due); }
fn magnitude(x: vec2u) -> vec2u { return negated_if(is_negative(x), x); }

fn mul_wide(a: vec2u, b: vec2u) -> vec2u {
  let first = (a.x >> 16u) * (b.x & 0xFFFFu) + (((a.x & 0xFFFFu) * (b.x & 0xFFFFu)) >> 16u);
  let second = (a.x & 0xFFFFu) * (b.x >> 16u) + (first & 0xFFFFu);
  let carry = (a.x >> 16u) * (b.x >> 16u) + (first >> 16u) + (second >> 16u);
  return vec2u(a.x * b.x, carry + a.x * b.y + a.y * b.x);
}

fn shl_wide(x: vec2u, count: u32) -> vec2u {
  let n = count & 31u;
  return select(vec2u(x.x << n, (x.y << n) | ((x.x >> 1u) >> (31u - n))), vec2u(0u, x.x << n), (count & 32u) != 0u);
}

fn shr_uwide(x: vec2u, count: u32) -> vec2u {
  let n = count & 31u;
  return select(vec2u((x.x >> n) | ((x.y << 1u) << (31u - n)), x.y >> n), vec2u(x.y >> n, 0u), (count & 32u) != 0u);
}

fn shr_wide(x: vec2u, count: u32) -> vec2u {
  let signs = vec2u(u32(i32(x.y) >> 31u));
  return shr_uwide(x ^ signs, count) ^ signs;
}

fn div_uwide(a: vec2u, b: vec2u) -> vec2u {
  if (a.y | b.y) == 0u { return vec2u(a.x / b.x, 0u); }
  var quotient = vec2u();
  var rest = a;
  for (var bit = 63; bit >= 0; bit -= 1) {
    if !less_uwide(shr_uwide(rest, u32(bit)), b) {
      rest = sub_wide(rest, shl_wide(b, u32(bit)));
      quotient |= shl_wide(vec2u(1u, 0u), u32(bit));
    }
  }
  return quotient;
}

fn div_wide(a: vec2u, b: vec2u) -> vec2u { return negated_if(is_negative(a ^ b), div_uwide(magnitude(a), magnitude(b))); }
fn rem_uwide(a: vec2u, b: vec2u) -> vec2u { return sub_wide(a, mul_wide(div_uwide(a, b), b)); }
fn rem_wide(a: vec2u, b: vec2u) -> vec2u { return sub_wide(a, mul_wide(div_wide(a, b), b)); }

fn floordiv_wide(a: vec2u, b: vec2u) -> vec2u {
  let q = div_wide(a, b);
  let is_above = any(mul_wide(q, b) != a) & is_negative(a ^ b);
  return select(sub_wide(q, vec2u(u32(is_above), 0u)), vec2u(), all(b == vec2u()));
}

// Conversions.

fn float_of_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn size_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7FFFFFFFu; }
fn is_nan(x: f32) -> bool { return size_bits(x) > 0x7F800000u; }
fn is_finite(x: f32) -> bool { return size_bits(x) < 0x7F800000u; }
fn infinity() -> f32 { return float_of_bits(0x7F800000u); }
fn nan() -> f32 { return float_of_bits(0x7FC00000u); }
fn keeping_nan(x: f32, y: f32) -> f32 { return select(y, x, is_nan(x)); }
fn with_sign_of(x: f32, y: f32) -> f32 { return bitcast<f32>(size_bits(y) | (bitcast<u32>(x) & 0x80000000u)); }

// To the nearest, or the even one.
fn rounded_shift(x: u32, count: u32) -> u32 { return (x + (1u << (count - 1u)) - 1u + ((x >> count) & 1u)) >> count; }

fn float_of_uwide(x: vec2u) -> f32 {
  let zeros = select(32u + countLeadingZeros(x.x), countLeadingZeros(x.y), x.y != 0u);
  let top = shl_wide(x, zeros);
  let mantissa = rounded_shift((top.y >> 1u) | u32((top.x | (top.y & 1u)) != 0u), 7u);
  return select(bitcast<f32>(((189u - zeros) << 23u) + mantissa), 0.0, zeros == 64u);
}

fn float_of_wide(x: vec2u) -> f32 { return select(1.0, -1.0, is_negative(x)) * float_of_uwide(magnitude(x)); }
fn i32_of_float(x: f32) -> i32 { return select(i32(x), 0, is_nan(x)); }

fn wide_of_float(x: f32) -> vec2u {
  let exponent = size_bits(x) >> 23u;
  let mantissa = vec2u((size_bits(x) & 0x7FFFFFu) | 0x800000u, 0u);
  let whole = select(shr_uwide(mantissa, min(150u - exponent, 63u)), shl_wide(mantissa, exponent - 150u), exponent > 150u);
  return select(negated_if(x < 0.0, whole), vec2u(0u, 0x80000000u), exponent > 190u);
}

fn from_half(half_bits: i32) -> f32 {
  let size = u32(half_bits) & 0x7FFFu;
  let normal = (size << 13u) + select(112u << 23u, 224u << 23u, size >= 0x7C00u);
  let bits = select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u);
  return bitcast<f32>(bits | ((u32(half_bits) & 0x8000u) << 16u));
}

fn to_half(x: f32) -> i32 {
  let size = size_bits(x);
  var bits = select(rounded_shift(size - (112u << 23u), 13u), u32(round(abs(x) * 0x1p24f)), size < (113u << 23u));
  bits = select(bits, select(0x7C00u, 0x7E00u, is_nan(x)), size >= (143u << 23u));
  return i32(bits | ((bitcast<u32>(x) >> 16u) & 0x8000u));
}

// Functions of floats. The polynomials of erf, gelu and tanh are those of the core's `maths`.

fn exp_f32(x: f32) -> f32 { return keeping_nan(x, select(select(exp(x), infinity(), x > 88.72284), 0.0, x < -104.0)); }
fn exp_weight_f32(x: f32) -> f32 { return keeping_nan(x, select(exp(x), 0.0, x < -69.0)); }
fn sigmoid_f32(x: f32) -> f32 { return keeping_nan(x, select(1.0 / (1.0 + exp(min(-x, 87.0))), 0.0, x < -87.0)); }

fn expm1_f32(x: f32) -> f32 {
  let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x / 40320.0)));
  return select(exp_f32(x) - 1.0, x + x * x * (0.5 + x * (1.0 / 6.0 + x * tail)), abs(x) < 0.5);
}

// log(1 + f) = 2 atanh(f / (f + 2)), for 1 + f within a factor of sqrt(2) of 1.
fn log_near_one(f: f32) -> f32 {
  let s = f / (f + 2.0);
  let t = s * s;
  return 2.0 * s + s * t * (2.0 / 3.0 + t * (2.0 / 5.0 + t * (2.0 / 7.0 + t * (2.0 / 9.0))));
}

fn log_f32(x: f32) -> f32 {
  let is_subnormal = size_bits(x) < 0x800000u;
  let bits = bitcast<i32>(select(x, f32(size_bits(x)), is_subnormal));
  let exponent = (bits - 0x3F3504F3) >> 23u;
  let whole = f32(exponent - select(0, 149, is_subnormal));
  let y = whole * 0.6931471805599453 + log_near_one(bitcast<f32>(bits - (exponent << 23u)) - 1.0);
  return select(select(select(x, y, is_finite(x)), nan(), bitcast<i32>(x) < 0), -infinity(), size_bits(x) == 0u);
}

fn log1p_f32(x: f32) -> f32 { return select(log_f32(1.0 + x), log_near_one(x), abs(x) < 0.29); }

fn tanh_f32(x: f32) -> f32 {
  let t = x * x;
  let near = -0.33333295 + t * (0.133317251 + t * (-0.0537598237 + t * (0.0206969122 + t * -0.00576320243)));
  let far = 1.0 - 2.0 / (exp(2.0 * min(abs(x), 10.0)) + 1.0);
  return keeping_nan(x, with_sign_of(x, select(far, x + x * t * near, abs(x) < 0.625)));
}

fn erf_f32(x: f32) -> f32 {
  let t = x * x;
  let a = min(abs(x), 4.0);
  let near = -0.0268544447 + t * (0.00518953549 + t * (-0.000802084244 + t * 7.88912296e-05));
  let far = -0.14663563 + a * (0.0304602538 + a * (-0.00398269294 + a * 0.000240468505));
  let small = x * (1.12837917 + t * (-0.376126271 + t * (0.112836002 + t * near)));
  let large = 1.0 - exp2(-0.00082290373 + a * (-1.62466558 + a * (-0.923010631 + a * far)));
  return keeping_nan(x, select(with_sign_of(x, large), small, a < 1.0));
}

fn gelu_f32(x: f32) -> f32 {
  let a = min(abs(x), 6.0);
  let far = -0.0530706888 + a * (0.00785414044 + a * (-0.000699301234 + a * 2.50542261e-05));
  let tail = select(exp2(-0.999999546 + a * (-1.15112888 + a * (-0.459013879 + a * far))), 0.0, abs(x) > 6.0);
  return x * select(1.0 - tail, tail, x < 0.0);
}

// Small whole powers are products, so that they are exact where they can be.
fn pow_f32(x: f32, y: f32) -> f32 {
  let is_whole = floor(y) == y;
  if is_whole & (abs(y) <= 64.0) {
    var power = 1.0;
    var square = select(x, 1.0 / x, y < 0.0);
    for (var bit = 0u; bit < 7u; bit += 1u) {
      power = select(power, power * square, ((u32(abs(y)) >> bit) & 1u) != 0u);
      square *= square;
    }
    return power;
  }
  let size = select(exp_f32(y * log_f32(abs(x))), 1.0, abs(x) == 1.0);
  let is_odd = is_whole & (floor(y * 0.5) != y * 0.5);
  return select(select(size, with_sign_of(x, size), is_odd), nan(), (x < 0.0) & is_finite(x) & !is_whole);
}

// Exact, by long division of the mantissas.
fn fmod_f32(x: f32, y: f32) -> f32 {
  if !is_finite(x) | is_nan(y) | (size_bits(y) == 0u) { return nan(); }
  if size_bits(x) < size_bits(y) { return x; }
  let sizes = vec2u(size_bits(x), size_bits(y));
  let exponents = max(sizes >> vec2u(23u), vec2u(1u));
  let mantissas = sizes - ((exponents - 1u) << vec2u(23u));
  var rest = mantissas.x % mantissas.y;
  for (var left = exponents.x - exponents.y; left > 0u; left -= min(left, 8u)) {
    rest = (rest << min(left, 8u)) % mantissas.y;
  }
  return with_sign_of(x, f32(rest) * 0x1p-23f * bitcast<f32>(exponents.y << 23u));
}

// sin(|x| + quarters * pi / 2). The angle is reduced in integers, with as many bits of 2 / pi as its exponent needs.
fn turned_sine(x: f32, quarters: u32) -> f32 {
  var two_over_pi = array(0u, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u, 0xFE5163ABu);
  let first = clamp(size_bits(x) >> 23u, 126u, 254u) - 120u;
  let word = first >> 5u;
  let high = shl_wide(vec2u(two_over_pi[word + 1u], two_over_pi[word]), first & 31u).y;
  let low = shl_wide(vec2u(two_over_pi[word + 2u], two_over_pi[word + 1u]), first & 31u).y;
  let last = shl_wide(vec2u(two_over_pi[word + 3u], two_over_pi[word + 2u]), first & 31u).y;
  let mantissa = vec2u((size_bits(x) & 0x7FFFFFu) | 0x800000u, 0u);
  let turn = add_wide(mul_wide(vec2u(low, high), mantissa), vec2u(mul_wide(vec2u(last, 0u), mantissa).y, 0u));
  let nearest = (turn.y + 0x20000000u) >> 30u;
  let is_small = abs(x) < 0.75;
  let r = select(float_of_wide(vec2u(turn.x, turn.y - (nearest << 30u))) * (6.283185307179586 * 0x1p-64), abs(x), is_small);
  let quadrant = select(nearest, 0u, is_small) + quarters;
  let t = r * r;
  let sine = r + r * t * (-1.0 / 6.0 + t * (1.0 / 120.0 + t * (-1.0 / 5040.0 + t / 362880.0)));
  let cosine = 1.0 + t * (-0.5 + t * (1.0 / 24.0 + t * (-1.0 / 720.0 + t * (1.0 / 40320.0 - t / 3628800.0))));
  let y = select(sine, cosine, (quadrant & 1u) != 0u);
  return select(nan(), select(y, -y, (quadrant & 2u) != 0u), is_finite(x));
}

fn sin_f32(x: f32) -> f32 { return with_sign_of(x, 1.0) * turned_sine(x, 0u); }
fn cos_f32(x: f32) -> f32 { return turned_sine(x, 1u); }

// The angle of (x, y), where neither is negative. It is turned to within pi / 8 of an axis, for Taylor's series.
fn angle_of(x: f32, y: f32) -> f32 {
  let is_steep = y > 2.4142135 * x;
  let is_flat = x > 2.4142135 * y;
  let r = select(select((y - x) / (y + x), y / x, is_flat), -x / y, is_steep);
  let t = r * r;
  let tail = 1.0 / 9.0 + t * (-1.0 / 11.0 + t * (1.0 / 13.0 + t * (-1.0 / 15.0 + t / 17.0)));
  let axis = select(select(0.7853981633974483, 0.0, is_flat), 1.5707963267948966, is_steep);
  return axis + r + r * t * (-1.0 / 3.0 + t * (0.2 + t * (-1.0 / 7.0 + t * tail)));
}

fn other_leg(x: f32) -> f32 { return sqrt((1.0 - x) * (1.0 + x)); }
fn atan_f32(x: f32) -> f32 { return keeping_nan(x, with_sign_of(x, angle_of(1.0, min(abs(x), 1e30)))); }
fn asin_f32(x: f32) -> f32 { return select(nan(), with_sign_of(x, angle_of(other_leg(x), abs(x))), abs(x) <= 1.0); }

fn acos_f32(x: f32) -> f32 {
  let angle = angle_of(abs(x), other_leg(x));
  return select(nan(), select(angle, 3.141592653589793 - angle, x < 0.0), abs(x) <= 1.0);
}
