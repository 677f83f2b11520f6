// Stands in for NVRTC. It compiles nothing: the stand-in driver runs a kernel's host build, and
// asks of an image only that it starts like a cubin or like PTX.
#include <cstring>

#include "machine.h"

namespace stand_in::nvrtc {

enum Status : int { OK = 0, INVALID_INPUT = 3, INVALID_PROGRAM = 4, COMPILATION = 6 };

constexpr int ARCHITECTURES[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

struct Program {
    std::string source, log = {}, cubin = {}, ptx = {};
};

// The size of a text counts its closing NUL.
Status size_of(const Program* program, std::string Program::* part, bool is_text, size_t* size) {
    if (!program || !size) return program ? INVALID_INPUT : INVALID_PROGRAM;
    return *size = (program->*part).size() + is_text, OK;
}

Status copy(const Program* program, std::string Program::* part, bool is_text, char* to) {
    if (!program || !to) return program ? INVALID_INPUT : INVALID_PROGRAM;
    return memcpy(to, (program->*part).c_str(), (program->*part).size() + is_text), OK;
}

extern "C" {

Status nvrtcVersion(int* major, int* minor) {
    return *major = CUDA_VERSION / 1000, *minor = CUDA_VERSION % 1000 / 10, OK;
}

Status nvrtcGetNumSupportedArchs(int* count) { return *count = std::size(ARCHITECTURES), OK; }

Status nvrtcGetSupportedArchs(int* architectures) {
    return memcpy(architectures, ARCHITECTURES, sizeof ARCHITECTURES), OK;
}

const char* nvrtcGetErrorString(Status status) {
    switch (status) {
        case OK: return "NVRTC_SUCCESS";
        case INVALID_INPUT: return "NVRTC_ERROR_INVALID_INPUT";
        case INVALID_PROGRAM: return "NVRTC_ERROR_INVALID_PROGRAM";
        case COMPILATION: return "NVRTC_ERROR_COMPILATION";
    }
    return "NVRTC_ERROR unknown";
}

Status nvrtcCreateProgram(Program** program, const char* source, const char*, int header_count,
                          const char* const* headers, const char* const* names) {
    if (!program) return INVALID_PROGRAM;
    if (!source || header_count < 0 || (header_count && !(headers && names))) return INVALID_INPUT;
    return *program = new Program{source}, OK;
}

Status nvrtcDestroyProgram(Program** program) {
    if (!program || !*program) return INVALID_PROGRAM;
    delete *program;
    return *program = nullptr, OK;
}

// As with NVRTC, only a real architecture gives a cubin.
Status nvrtcCompileProgram(Program* program, int option_count, const char* const* options) {
    if (!program) return INVALID_PROGRAM;
    if (knob("STAND_IN_NVRTC_FAILS"))
        return program->log = "STAND_IN_NVRTC_FAILS is set", COMPILATION;
    std::string text;
    for (int i = 0; i < option_count; ++i) text += std::string(options[i]) + "\n";
    const bool is_real = text.find("sm_") != text.npos;
    program->ptx = ".version 9.2\n" + text + program->source;
    program->cubin = is_real ? "\177ELF" + text + program->source : "";
    return OK;
}

#define OUTPUT(NAME, PART, IS_TEXT)                               \
    Status nvrtcGet##NAME##Size(Program* program, size_t* size) { \
        return size_of(program, &Program::PART, IS_TEXT, size);   \
    }                                                             \
    Status nvrtcGet##NAME(Program* program, char* to) {           \
        return copy(program, &Program::PART, IS_TEXT, to);        \
    }

OUTPUT(ProgramLog, log, true)
OUTPUT(PTX, ptx, true)
OUTPUT(CUBIN, cubin, false)
}

}  // namespace stand_in::nvrtc
