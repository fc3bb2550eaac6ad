//! The entry points that UCX hooks by overwriting their first instructions. It can move only a few kinds of instruction
//! out of the way, so on x86-64 each of these starts with 15 bytes of such a kind that do nothing.

macro_rules! hookable {
    ($($module:ident: $($symbol:ident)*;)*) => {$($(
        #[cfg(not(target_arch = "x86_64"))]
        pub use super::$module::$symbol;

        #[cfg(target_arch = "x86_64")]
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub extern "C" fn $symbol() {
            std::arch::naked_asm!(
                "mov eax, 0", "mov eax, 0", "mov eax, 0", "jmp {}", sym super::$module::$symbol
            )
        }
    )*)*};
}

hookable! {
    memory: cuMemAlloc_v2 cuMemAllocManaged cuMemFree_v2 cuMemFreeHost;
    pool: cuMemAllocAsync cuMemAllocFromPoolAsync cuMemFreeAsync;
    vmm: cuMemMap cuMemUnmap;
}
