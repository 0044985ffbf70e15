/* Runs a kernel's job that lies in a file: `run_job FILE ADDRESS OFFSET`. The file is mapped at ADDRESS, which
 * its pointers assume, and the job is OFFSET bytes into it. With no arguments, lists the instruction sets. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

const char *potluck_instruction_sets(void);
void ENTRY(void *job);

int main(int count, char **words) {
    if (count < 4) return puts(potluck_instruction_sets()) < 0;
    int file = open(words[1], O_RDWR);
    char *wanted = (char *)atol(words[2]);
    if (mmap(wanted, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != wanted) return 1;
    ENTRY(wanted + atol(words[3]));
    return 0;
}
