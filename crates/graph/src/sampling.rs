//! How a token is chosen from logits.

/// A change to one token's logit: penalties and biases are lists of these.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Adjustment {
    /// Whose logit.
    pub token: u32,
    /// Divides a positive logit and multiplies a negative one. Above zero.
    pub divisor: f32,
    /// Added after that. Finite.
    pub term: f32,
}

impl Adjustment {
    /// The changed logit.
    pub fn apply(self, logit: f32) -> f32 {
        (if logit > 0.0 { logit / self.divisor } else { logit * self.divisor }) + self.term
    }
}

/// One segment's settings for choosing a token. The default takes the likeliest, and the lowest of equals.
///
/// After the adjustments, bans and temperature, `top_k`, `top_p` and `min_p` apply in that order, each to what the
/// one before has left, and none parts equal logits. Of the rest, the token with the largest ratio of probability
/// to [`wait`](Self::wait) is chosen. That draws from their distribution with no sort or running sum, and the same
/// seed gives the same token on every device unless two come within rounding of each other.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampling<'a> {
    /// Tokens that this choice must avoid.
    pub banned: [Option<u32>; 2],
    /// If given, only tokens whose bit is set: token t is bit `t % 32` of word `t / 32`. It covers every logit.
    pub allowed: Option<&'a [u32]>,
    /// In rising order of token, each at most once.
    pub adjustments: &'a [Adjustment],
    /// Divides the logits. At zero the likeliest token is taken, and the settings below do nothing.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Keeps the tokens that have at least this share of the largest probability.
    pub min_p: f32,
    /// With the position, it fixes the draw.
    pub seed: u64,
}

impl Default for Sampling<'_> {
    fn default() -> Self {
        Self {
            banned: [None; 2],
            allowed: None,
            adjustments: &[],
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
        }
    }
}

impl Sampling<'_> {
    /// The draws of one call share a [`key`](Self::key), so the nth adds n times this to its tokens for
    /// [`uniform`](Self::uniform). No vocabulary is larger.
    pub const DRAW_STRIDE: u32 = 1 << 20;

    /// The key of the draw from the logits of the row at `position`.
    pub fn key(&self, position: usize) -> [u32; 2] {
        let (low, high) = (self.seed as u32, (self.seed >> 32) as u32);
        let first = mix(mix(low ^ 0x9e37_79b9).wrapping_add(position as u32) ^ mix(high));
        [first, mix(mix(first ^ high).wrapping_add(low))]
    }

    /// A uniform draw between 0 and 1 for `token`, finest near 0, where the winners are.
    #[inline]
    pub fn uniform(key: [u32; 2], token: u32) -> f32 {
        let bits = mix(mix(token ^ key[0]).wrapping_add(key[1]));
        ((bits.min(0xffff_ff00) as f32) + 0.5) * (1.0 / 4_294_967_296.0)
    }

    /// The exponential draw that a [`uniform`](Self::uniform) one stands for. It is never the smaller of the two.
    #[inline]
    pub fn wait(uniform: f32) -> f32 {
        -(-uniform).ln_1p()
    }

    /// Whether these settings make sense for rows of from `fewest` to `most` logits.
    pub(crate) fn is_valid(&self, [fewest, most]: [usize; 2]) -> bool {
        let is_sound = |change: &Adjustment| {
            (change.token as usize) < fewest
                && change.divisor.is_normal()
                && change.divisor > 0.0
                && change.term.is_finite()
        };
        self.allowed.is_none_or(|words| words.len() >= most.div_ceil(32))
            && self.adjustments.iter().all(is_sound)
            && self.adjustments.is_sorted_by(|a, b| a.token < b.token)
            && (0.0..=f32::MAX).contains(&self.temperature)
            && [self.top_p, self.min_p].iter().all(|share| (0.0..=1.0).contains(share))
    }
}

/// The finaliser of MurmurHash3. It needs only the 32-bit integers that every GPU has.
#[inline]
fn mix(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}

/// A chosen token.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Choice {
    /// Its id.
    pub token: u32,
    /// The natural log of its probability among the allowed tokens, after the adjustments and before the temperature.
    pub log_probability: f32,
}
