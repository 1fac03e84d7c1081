//! A queue for events and completions, which are built in their place and read there.
//!
//! A `VecDeque` takes each value through the stack on its way in and out. That costs one of these about 60
//! instructions, and a stall.

/// It is a vector whose start has been read. It starts over whenever all has, so a short queue stays in the cache.
pub(crate) struct Fifo<T> {
    values: Vec<T>,
    read: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { values: Vec::new(), read: 0 }
    }
}

impl<T: Copy> Fifo<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.values.len() - self.read
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        self.values.push(value);
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<&T> {
        self.values.get(self.read)
    }

    /// Removes the oldest, which it must have.
    #[inline(always)]
    pub fn pass(&mut self) {
        self.read += 1;
        if self.read == self.values.len() {
            self.read = 0;
            self.values.clear();
        } else if self.read > self.values.len() / 2 {
            self.drop_read();
        }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let oldest = *self.oldest()?;
        self.pass();
        Some(oldest)
    }

    #[cold]
    fn drop_read(&mut self) {
        self.values.drain(..std::mem::take(&mut self.read));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn values_come_out_in_order_and_those_that_were_read_take_no_more_room_than_the_rest() {
        let (mut fifo, mut model, mut random) =
            (Fifo::default(), VecDeque::new(), fastrand::Rng::with_seed(1));
        for value in 0..10_000 {
            if random.u8(..10) < if value / 500 % 2 == 0 { 7 } else { 3 } {
                fifo.push(value);
                model.push_back(value);
            } else {
                assert_eq!(fifo.pop(), model.pop_front());
            }
            assert_eq!((fifo.len(), fifo.is_empty()), (model.len(), model.is_empty()));
            assert!(model.front() == fifo.oldest() && fifo.values.len() <= 2 * model.len());
        }
    }
}
