//! A queue whose push and pop are always inlined, and check nothing twice. A call to `VecDeque`'s
//! takes its value through the stack, and loading that in wider pieces than it was stored in stalls
//! the processor.
#![allow(unsafe_code)]

use std::mem::{self, MaybeUninit};

/// A queue that grows as needed.
pub struct Fifo<T> {
    /// A power of two of them. Those that `head..tail` wrap onto hold values.
    slots: Box<[MaybeUninit<T>]>,
    head: usize,
    tail: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Box::new_uninit_slice(1), head: 0, tail: 0 }
    }
}

impl<T> Fifo<T> {
    /// How many values it holds.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    /// Whether it holds none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline(always)]
    fn index(&self, position: usize) -> usize {
        position & (self.slots.len() - 1)
    }

    #[inline(always)]
    fn slot(&mut self, position: usize) -> &mut MaybeUninit<T> {
        let index = self.index(position);
        // SAFETY: there is at least one slot, so the index is below their number.
        unsafe { self.slots.get_unchecked_mut(index) }
    }

    /// The value that has `place` older ones before it.
    #[inline(always)]
    pub fn get(&mut self, place: usize) -> Option<&mut T> {
        // SAFETY: the position lies in `head..tail`.
        (place < self.len()).then(|| unsafe { self.slot(self.head + place).assume_init_mut() })
    }

    /// Appends what `make` gives, unless the queue would have to grow.
    #[inline(always)]
    pub fn push_within(&mut self, make: impl FnOnce() -> T) -> bool {
        let (tail, fits) = (self.tail, self.len() != self.slots.len());
        if fits {
            self.slot(tail).write(make());
            self.tail = tail + 1;
        }
        fits
    }

    /// Appends what `make` gives.
    #[inline(always)]
    pub fn push(&mut self, make: impl FnOnce() -> T) {
        if self.len() == self.slots.len() {
            self.grow();
        }
        self.push_within(make);
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        let wider = Self { slots: Box::new_uninit_slice(2 * self.slots.len()), head: 0, tail: 0 };
        let mut old = mem::replace(self, wider);
        while let Some(value) = old.pop() {
            self.push_within(|| value);
        }
    }

    /// Takes the oldest value.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let head = self.head;
        (head != self.tail).then(|| {
            self.head = head + 1;
            // SAFETY: the slot held a value, and no longer counts as doing so.
            unsafe { self.slot(head).assume_init_read() }
        })
    }

    /// Removes the value at `place`, by moving the fewer of the others.
    pub fn remove(&mut self, place: usize) -> Option<T> {
        self.get(place)?;
        let (head, at, last) = (self.head, self.head + place, self.tail - 1);
        let swap_with_next = |at: usize| {
            let (this, next) = (self.index(at), self.index(at + 1));
            self.slots.swap(this, next);
        };
        if at - head < last - at {
            (head..at).rev().for_each(swap_with_next);
            return self.pop();
        }
        (at..last).for_each(swap_with_next);
        self.tail = last;
        // SAFETY: as in `pop`.
        Some(unsafe { self.slot(last).assume_init_read() })
    }

    /// Takes every value, oldest first, and the memory with them.
    pub fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        let mut all = mem::take(self);
        std::iter::from_fn(move || all.pop())
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, rc::Rc};

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_acts_as_a_deque_and_drops_each_value_once(moves in any::<Vec<(u8, u8)>>()) {
            let (mut fifo, mut model, count) = (Fifo::default(), VecDeque::new(), Rc::new(()));
            fifo.push(|| (usize::MAX, Rc::clone(&count)));
            model.push_back(usize::MAX);
            for (id, (kind, place)) in moves.into_iter().enumerate() {
                let (value, place) = (|| (id, Rc::clone(&count)), usize::from(place % 16));
                match kind % 8 {
                    0 => prop_assert_eq!(fifo.pop().map(|it| it.0), model.pop_front()),
                    1 | 2 => prop_assert_eq!(fifo.remove(place).map(|it| it.0), model.remove(place)),
                    3 => model.extend(fifo.push_within(value).then_some(id)),
                    _ => {
                        fifo.push(value);
                        model.push_back(id);
                    }
                }
                prop_assert_eq!(fifo.get(place).map(|it| it.0), model.get(place).copied());
                prop_assert_eq!(Rc::strong_count(&count) - 1, model.len());
            }
            drop(fifo);
            prop_assert_eq!(Rc::strong_count(&count), 1);
        }
    }
}
