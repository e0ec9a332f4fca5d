//! The pages of one cache: who holds them, and which can be found again by the text that they hold.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use crate::backend::ops::PAGE_TOKENS;

/// A page's tokens, and the serial of the page before them. No serial is used twice, so equal names mean equal
/// prefixes.
pub(super) type Name = (u64, [u32; PAGE_TOKENS]);

#[derive(Default)]
struct Page {
    holders: usize,
    /// With its serial.
    name: Option<(Name, u64)>,
    /// When it was last released, if it has a name.
    released: u64,
}

#[derive(Default)]
pub(super) struct Pages {
    capacity: usize,
    /// Grows on demand, so that a large cache stays mostly untouched.
    pages: Vec<Page>,
    /// Pages without holders, in the order to reuse them: nameless ones, then the longest idle.
    idle: BTreeSet<(u64, i32)>,
    by_name: HashMap<Name, i32>,
    clock: u64,
}

impl Pages {
    pub fn available(&self) -> usize {
        self.idle.len() + self.capacity - self.pages.len()
    }

    /// One must be available.
    pub fn take(&mut self) -> i32 {
        let keep_named =
            self.pages.len() < self.capacity && self.idle.first().is_some_and(|&(released, _)| released > 0);
        let reused = if keep_named { None } else { self.idle.pop_first() };
        let page = reused.map_or(self.pages.len() as i32, |(_, page)| page);
        self.pages.resize_with(self.pages.len().max(page as usize + 1), Page::default);
        self.forget(page);
        self.pages[page as usize].holders = 1;
        page
    }

    pub fn release(&mut self, page: i32) {
        let entry = &mut self.pages[page as usize];
        entry.holders -= 1;
        if entry.holders == 0 {
            self.clock += 1;
            entry.released = if entry.name.is_some() { self.clock } else { 0 };
            self.idle.insert((entry.released, page));
        }
    }

    /// The page of this name, and its serial.
    pub fn find(&self, name: &Name) -> Option<(i32, u64)> {
        let page = *self.by_name.get(name)?;
        Some((page, self.pages[page as usize].name?.1))
    }

    pub fn share(&mut self, page: i32) {
        let entry = &mut self.pages[page as usize];
        self.idle.remove(&(entry.released, page));
        entry.holders += 1;
    }

    /// Gives a held page a name that no page has, and returns its serial.
    pub fn christen(&mut self, page: i32, name: Name) -> u64 {
        self.forget(page);
        self.clock += 1;
        self.pages[page as usize].name = Some((name, self.clock));
        self.by_name.insert(name, page);
        self.clock
    }

    /// Lets a holder write to a page, unless others hold it too.
    pub fn make_private(&mut self, page: i32) -> bool {
        let alone = self.pages[page as usize].holders == 1;
        if alone {
            self.forget(page);
        }
        alone
    }

    fn forget(&mut self, page: i32) {
        if let Some((name, _)) = self.pages[page as usize].name.take() {
            self.by_name.remove(&name);
        }
    }
}

/// Clones share their pages.
#[derive(Clone)]
pub struct PagePool(pub(super) Rc<RefCell<Pages>>);

impl PagePool {
    pub fn new(capacity: usize) -> Self {
        Self(Rc::new(RefCell::new(Pages { capacity, ..Pages::default() })))
    }

    pub fn capacity(&self) -> usize {
        self.0.borrow().capacity
    }

    pub fn pages_in_use(&self) -> usize {
        self.capacity() - self.0.borrow().available()
    }
}
