# A 64 KiB boot ROM for bochs.py. It enters long mode with AVX-512 on, makes one call, and stops in the debugger.
# At CALL lie the function's address and its six arguments; its result replaces the address.
    .set ROM, 0xF0000
    .set PAGE_TABLES, 0x100000
    .set CALL, 0x103000
    .set END, CALL + 72             # Holds the address at which the image ends.
    .set STACK, 0x200000

    .code16
start:
    lgdtl %cs:descriptors_pointer - start
    movl $0x40620, %eax             # Long addresses, SSE, and XSAVE.
    movl %eax, %cr4
    movl $PAGE_TABLES, %eax
    movl %eax, %cr3
    movl $0xC0000080, %ecx          # Long mode.
    movl $0x100, %eax
    xorl %edx, %edx
    wrmsr
    movl $0x80000023, %eax          # Paging, protection, and the floating-point unit.
    movl %eax, %cr0
    ljmpl $8, $ROM + long_mode - start

    .code64
long_mode:
    movl $PAGE_TABLES, %eax         # Bochs loads the image in one piece but maps it as it is touched,
1:  movb (%rax), %bl                # so touch it in order.
    addq $0x1000, %rax
    cmpq END, %rax
    jb 1b
    movl $STACK, %esp
    xorl %ecx, %ecx
    movl $0xE7, %eax                # All vector and mask registers.
    xsetbv
    movq CALL + 8, %rdi
    movq CALL + 16, %rsi
    movq CALL + 24, %rdx
    movq CALL + 32, %rcx
    movq CALL + 40, %r8
    movq CALL + 48, %r9
    callq *CALL
    movq %rax, CALL
    xchgw %bx, %bx

descriptors:
    .quad 0, 0x00209B0000000000
descriptors_pointer:
    .word 15
    .long ROM + descriptors - start

    .code16
    .org 0xFFF0
    ljmp $ROM >> 4, $0
    .org 0x10000
