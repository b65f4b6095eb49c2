//! A Bloom filter of two to four bytes a member, with each member's bits in one word.

pub(crate) struct BloomFilter(Vec<u64>);

impl BloomFilter {
    pub fn with_capacity(members: usize) -> Self {
        Self(vec![0; (members / 4).next_power_of_two()])
    }

    pub fn insert(&mut self, hash: u32) {
        let (word, bits) = self.place(hash);
        self.0[word] |= bits;
    }

    pub fn may_contain(&self, hash: u32) -> bool {
        let (word, bits) = self.place(hash);
        self.0[word] & bits == bits
    }

    fn place(&self, hash: u32) -> (usize, u64) {
        let mixed = u64::from(hash).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let bits = 1 << (mixed >> 58) | 1 << (mixed >> 52 & 63) | 1 << (mixed >> 46 & 63);
        (hash as usize & (self.0.len() - 1), bits)
    }
}
