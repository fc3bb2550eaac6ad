//! Thread modes, as types.

use std::{
    cell::RefCell,
    ops::{Deref, DerefMut},
    rc::Rc,
    sync::{Arc, Mutex, PoisonError, TryLockError},
};

/// The mode of a worker that stays on one thread. It takes no lock and is not `Send`.
#[derive(Debug)]
pub enum Local {}

/// The mode of a worker that any thread may use. It takes a lock for each call, is `Send + Sync`,
/// and needs `Send` buffers and handlers.
#[derive(Debug)]
pub enum Shared {}

/// [`Local`] or [`Shared`]. The items of its sealing supertrait are not a stable API.
pub trait Mode: Sharing {}

impl Mode for Local {}
impl Mode for Shared {}

/// What a worker in mode `M` may hold: anything if it is [`Local`], and otherwise what is `Send`.
pub trait Fits<M>: Checked<M> {}

impl<M, T: Checked<M>> Fits<M> for T {}

pub trait Checked<M> {}

impl<T> Checked<Local> for T {}
impl<T: Send> Checked<Shared> for T {}

pub trait Sharing: Sized + 'static {
    const SHARED: bool;
    type Counted<T>: Deref<Target = T> + Clone + From<T>;
    type Lock<T>: From<T>;

    fn lock<T>(lock: &Self::Lock<T>) -> impl DerefMut<Target = T>;
    fn try_lock<T>(lock: &Self::Lock<T>) -> Option<impl DerefMut<Target = T>>;
}

impl Sharing for Local {
    const SHARED: bool = false;
    type Counted<T> = Rc<T>;
    type Lock<T> = RefCell<T>;

    #[inline(always)]
    fn lock<T>(lock: &RefCell<T>) -> impl DerefMut<Target = T> {
        lock.borrow_mut()
    }

    #[inline(always)]
    fn try_lock<T>(lock: &RefCell<T>) -> Option<impl DerefMut<Target = T>> {
        lock.try_borrow_mut().ok()
    }
}

/// Poison is ignored: only a waker or a destructor can panic under a lock, and it leaves the queue intact.
impl Sharing for Shared {
    const SHARED: bool = true;
    type Counted<T> = Arc<T>;
    type Lock<T> = Mutex<T>;

    #[inline]
    fn lock<T>(lock: &Mutex<T>) -> impl DerefMut<Target = T> {
        lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    fn try_lock<T>(lock: &Mutex<T>) -> Option<impl DerefMut<Target = T>> {
        match lock.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}
