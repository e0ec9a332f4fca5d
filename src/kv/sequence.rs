//! One run of cached tokens.

use super::PagePool;
use crate::backend::ops::PAGE_TOKENS;

/// What a cached token stands for. Equal prefixes of keys have equal cache rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Text(u32),
    /// A token of the picture with this identity.
    Picture(u64),
}

impl Key {
    pub fn text(self) -> Option<u32> {
        if let Self::Text(id) = self { Some(id) } else { None }
    }
}

/// The tokens of each whole page, up to the first picture.
fn text_pages(keys: &[Key]) -> impl Iterator<Item = [u32; PAGE_TOKENS]> {
    let pages = keys.as_chunks::<PAGE_TOKENS>().0.iter().map(|page| page.map(Key::text));
    pages.take_while(|page| !page.contains(&None)).map(|page| page.map(Option::unwrap_or_default))
}

/// Cached tokens, their block table, and pages reserved for more. Dropping it frees them.
pub struct Sequence {
    pool: PagePool,
    /// The serial that stands before its first page. No page has one as high.
    root: u64,
    keys: Vec<Key>,
    pages: Vec<i32>,
}

impl PagePool {
    pub fn sequence(&self) -> Sequence {
        self.salted_sequence(0)
    }

    /// Sequences share pages only if their salts are equal.
    pub fn salted_sequence(&self, salt: usize) -> Sequence {
        Sequence { pool: self.clone(), root: u64::MAX - salt as u64, keys: Vec::new(), pages: Vec::new() }
    }
}

impl Sequence {
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// Without the reserved pages.
    pub fn block_table(&self) -> &[i32] {
        &self.pages[..self.keys.len().div_ceil(PAGE_TOKENS)]
    }

    /// The cache row of a token.
    pub fn slot(&self, token: usize) -> i32 {
        self.pages[token / PAGE_TOKENS] * PAGE_TOKENS as i32 + (token % PAGE_TOKENS) as i32
    }

    /// Makes room for this many tokens in all. When the pool has too few pages it takes none.
    #[must_use]
    pub fn reserve(&mut self, tokens: usize) -> bool {
        let (needed, mut pool) =
            (tokens.div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len()), self.pool.0.borrow_mut());
        let fits = needed <= pool.available();
        if fits {
            self.pages.extend((0..needed).map(|_| pool.take()));
        }
        fits
    }

    /// Their room must have been reserved.
    pub fn extend(&mut self, keys: &[Key]) {
        self.keys.extend(keys);
        assert!(self.keys.len() <= self.pages.len() * PAGE_TOKENS, "tokens were added without room for them");
    }

    /// Takes back tokens that were added since the last [`Self::publish`], and keeps their room.
    pub fn rewind(&mut self, tokens: usize) {
        self.keys.truncate(tokens);
    }

    /// Frees the reserve too. A page that others share cannot be cut, and goes whole.
    pub fn truncate(&mut self, tokens: usize) {
        let (mut kept, mut pool) = (tokens.min(self.keys.len()), self.pool.0.borrow_mut());
        if !kept.is_multiple_of(PAGE_TOKENS) && !pool.make_private(self.pages[kept / PAGE_TOKENS]) {
            kept -= kept % PAGE_TOKENS;
        }
        self.keys.truncate(kept);
        // Later pages go first, and so are reused first: they are of no use without the earlier ones.
        self.pages.drain(kept.div_ceil(PAGE_TOKENS)..).rev().for_each(|page| pool.release(page));
    }

    /// Becomes the longest start of `prompt` that is cached, here or in published pages. That never includes the last
    /// token, whose pass gives the next one.
    pub fn reuse_for(&mut self, prompt: &[Key]) {
        let prompt = &prompt[..prompt.len().saturating_sub(1)];
        self.truncate(self.keys.iter().zip(prompt).take_while(|(cached, wanted)| cached == wanted).count());
        let mut serial = self.root;
        let find = |tokens| {
            let (page, own) = self.pool.0.borrow().find(&(serial, tokens))?;
            serial = own;
            Some(page)
        };
        let published: Vec<i32> = text_pages(prompt).map_while(find).collect();
        if published.len() * PAGE_TOKENS > self.keys.len() {
            published.iter().for_each(|&page| self.pool.0.borrow_mut().share(page));
            self.truncate(0);
            (self.keys, self.pages) = (prompt[..published.len() * PAGE_TOKENS].to_vec(), published);
        }
    }

    /// Lets other sequences find the leading pages of text, whose rows have been computed.
    pub fn publish(&self) {
        let mut pool = self.pool.0.borrow_mut();
        text_pages(&self.keys).zip(&self.pages).fold(self.root, |before, (tokens, &page)| {
            pool.find(&(before, tokens)).map_or_else(|| pool.christen(page, (before, tokens)), |(_, serial)| serial)
        });
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.truncate(0);
    }
}
