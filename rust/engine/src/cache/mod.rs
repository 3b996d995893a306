//! The KV cache: pages, the table of them that a sequence has, and those kept for later requests.

mod prefix;
mod table;

pub(crate) use self::prefix::{PrefixCache, Scope};
pub(crate) use self::table::{Shifted, Table};

use rushlight_plan::Token;

/// The number of tokens that both begin with.
pub(crate) fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    const STRIDE: usize = 64;
    let strides = a.as_chunks::<STRIDE>().0.iter().zip(b.as_chunks().0);
    let same = STRIDE * strides.take_while(|(a, b)| a == b).count();
    same + a[same..].iter().zip(&b[same..]).take_while(|(a, b)| a == b).count()
}
