//! Tables of disjoint address ranges, in which UCC keeps the GPU memory that it has mapped. The
//! program owns the regions and does the locking.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ptr};

use crate::abi::*;

/// The bounds of a region are multiples of this.
const ALIGNMENT: usize = 16;

/// `ucs_pgt_region_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Region {
    start: usize,
    end: usize,
}

/// `ucs_pgtable_t`, of which a program reads only the count. The tree needs no directories, so the
/// program's allocator for them is never called.
#[repr(C)]
struct PageTable {
    /// The end of each region and its address, by its start.
    #[allow(clippy::box_collection)] // The program gives us one word for it.
    regions: Option<Box<BTreeMap<usize, (usize, *mut Region)>>>,
    unused: [c_uint; 5],
    count: c_uint,
    directory_functions: [*mut c_void; 2],
}

type Visitor = unsafe extern "C" fn(*const PageTable, *mut Region, *mut c_void);

impl PageTable {
    /// The regions that hold any of `first..=last`, from the highest down.
    fn overlapping(&self, first: usize, last: usize) -> impl Iterator<Item = *mut Region> {
        let below = self.regions.iter().flat_map(move |regions| regions.range(..=last).rev());
        below.map_while(move |(_, &(end, region))| (end > first && first <= last).then_some(region))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_pgtable_init(
    table: *mut PageTable,
    allocate: *mut c_void,
    release: *mut c_void,
) -> ucs_status_t {
    let empty = PageTable {
        regions: None,
        unused: [0; _],
        count: 0,
        directory_functions: [allocate, release],
    };
    // SAFETY: by the contract.
    unsafe { table.write(empty) };
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucs_pgtable_cleanup(table: &mut PageTable) {
    if table.count != 0 {
        say!(Warn, "the program frees a page table with {} regions; purge it first", table.count);
    }
    (table.regions, table.count) = (None, 0);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_pgtable_insert(
    table: &mut PageTable,
    region: *mut Region,
) -> ucs_status_t {
    // SAFETY: by the contract.
    let Region { start, end } = unsafe { *region };
    if start >= end || !(start | end).is_multiple_of(ALIGNMENT) {
        return UCS_ERR_INVALID_PARAM;
    }
    if table.overlapping(start, end - 1).next().is_some() {
        return UCS_ERR_ALREADY_EXISTS;
    }
    table.regions.get_or_insert_default().insert(start, (end, region));
    table.count += 1;
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_pgtable_remove(
    table: &mut PageTable,
    region: *mut Region,
) -> ucs_status_t {
    // SAFETY: by the contract.
    let Region { start, end } = unsafe { *region };
    match &mut table.regions {
        Some(regions) if regions.get(&start) == Some(&(end, region)) => regions.remove(&start),
        _ => return UCS_ERR_NO_ELEM,
    };
    table.count -= 1;
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucs_pgtable_lookup(table: &PageTable, address: usize) -> *mut Region {
    table.overlapping(address, address).next().unwrap_or(ptr::null_mut())
}

/// Visits the regions that hold any of `first..=last`, from the lowest up.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_pgtable_search_range(
    table: *const PageTable,
    first: usize,
    last: usize,
    visit: Visitor,
    argument: *mut c_void,
) {
    // SAFETY: by the contract. The table is not borrowed during a visit.
    unsafe {
        let found: Vec<_> = (*table).overlapping(first, last).collect();
        found.into_iter().rev().for_each(|region| visit(table, region, argument));
    }
}

/// Removes each region, and then visits it.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_pgtable_purge(
    table: *mut PageTable,
    visit: Visitor,
    argument: *mut c_void,
) {
    // SAFETY: by the contract. The table is not borrowed during a visit.
    unsafe {
        while let Some((_, (_, region))) = (*table).regions.as_mut().and_then(|it| it.pop_first()) {
            (*table).count -= 1;
            visit(table, region, argument);
        }
    }
}
