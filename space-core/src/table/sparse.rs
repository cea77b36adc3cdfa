//! A box for fields that few values use. While they have their defaults, it takes one word and no allocation.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::ops::{Deref, DerefMut};

pub trait SharedDefault: Default + 'static {
    fn shared_default() -> &'static Self;
}

/// Reading is free, and any mutable access allocates.
#[derive(Clone, Default)]
pub struct Sparse<T>(Option<Box<T>>);

impl<T: SharedDefault + PartialEq> Sparse<T> {
    pub fn new(value: T) -> Self {
        Self((value != *T::shared_default()).then(|| Box::new(value)))
    }
}

impl<T: SharedDefault> Deref for Sparse<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or_else(|| T::shared_default())
    }
}

impl<T: SharedDefault> DerefMut for Sparse<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}

impl<T: SharedDefault + Serialize> Serialize for Sparse<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }
}

impl<'de, T: SharedDefault + PartialEq + Deserialize<'de>> Deserialize<'de> for Sparse<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::new)
    }
}
