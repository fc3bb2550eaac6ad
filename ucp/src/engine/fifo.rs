//! A queue whose push and pop are always inlined. A call to `VecDeque`'s takes its value through
//! the stack, and loading that in wider pieces than it was stored in stalls the processor.

use std::mem;

pub struct Fifo<T> {
    /// A power of two of them.
    slots: Box<[Option<T>]>,
    head: usize,
    len: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Box::new([None]), head: 0, len: 0 }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn index(&self, place: usize) -> usize {
        self.head.wrapping_add(place) & (self.slots.len() - 1)
    }

    #[inline(always)]
    pub fn get(&mut self, place: usize) -> Option<&mut T> {
        self.slots.get_mut(self.index(place))?.as_mut()
    }

    /// Appends what `make` gives.
    #[inline(always)]
    pub fn push(&mut self, make: impl FnOnce() -> T) {
        if self.len == self.slots.len() {
            self.grow();
        }
        let slot = &mut self.slots[self.index(self.len)];
        self.len += 1;
        mem::forget(slot.replace(make()));
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let (mut slots, head) = (mem::take(&mut self.slots).into_vec(), mem::take(&mut self.head));
        slots.rotate_left(head % self.len);
        slots.resize_with(2 * self.len, || None);
        self.slots = slots.into();
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let value = self.slots.get_mut(self.index(0))?.take()?;
        (self.head, self.len) = (self.head.wrapping_add(1), self.len - 1);
        Some(value)
    }

    /// Removes the value at `place`, by moving the fewer of the others.
    pub fn remove(&mut self, place: usize) -> Option<T> {
        if place < self.len / 2 {
            (0..place).rev().for_each(|at| self.slots.swap(self.index(at), self.index(at + 1)));
            return self.pop();
        }
        self.len -= 1;
        (place..self.len).for_each(|at| self.slots.swap(self.index(at), self.index(at + 1)));
        self.slots[self.index(self.len)].take()
    }

    /// Takes every value, oldest first, and the memory with them.
    pub fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        let mut all = mem::take(self);
        std::iter::from_fn(move || all.pop())
    }
}
