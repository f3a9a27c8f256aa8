/* Memory for QEMU's microbit and mps2-an386, as targets.py configures them. */
MEMORY {
    flash : ORIGIN = 0, LENGTH = 4M
    ram : ORIGIN = 0x20000000, LENGTH = 256K
}

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
    .ARM.exidx : { *(.ARM.exidx*) } > flash
    .data : ALIGN(4) { data_start = .; *(.data*) data_end = .; } > ram AT > flash
    .bss : { *(.bss*) *(COMMON) bss_end = .; } > ram
    data_image = LOADADDR(.data);
    stack_top = ORIGIN(ram) + LENGTH(ram);
}
