// git.exe for wine. It hands its folder, variables and arguments to bridge.py, on Linux's Python.
// It is in C because git is called often, and Windows' Python is slow to start.
#include <fcntl.h>
#include <io.h>
#include <stdio.h>
#include <wchar.h>
#include <windows.h>

static void put(FILE* file, const wchar_t* text) { fwrite(text, 2, wcslen(text) + 1, file); }

static void copy(FILE* from, FILE* to) {
  char buffer[65536];
  _setmode(_fileno(from), _O_BINARY);
  _setmode(_fileno(to), _O_BINARY);
  for (size_t size; (size = fread(buffer, 1, sizeof buffer, from));) fwrite(buffer, 1, size, to);
}

// Wine's pipes are none of Linux's, so the request and the three streams go through files.
static char* path_of(const char* kind) {
  static char path[MAX_PATH];
  sprintf(path, "C:\\windows\\temp\\git-%lu.%s", GetCurrentProcessId(), kind);
  return path;
}

int wmain(int count, wchar_t** words, wchar_t** variables) {
  FILE* request = fopen(path_of("request"), "wb");
  put(request, _wgetcwd(NULL, 0));
  for (; *variables; variables++) put(request, *variables);
  put(request, L"");
  FILE* input = fopen(path_of("in"), "wb");
  for (int i = 1; i < count; i++) {
    put(request, words[i]);
    // With no such word, git reads no input, and a wait for its end might last for ever.
    const wchar_t* readers[] = {L"--stdin", L"--index-info", L"apply", L"mktree", L"fast-import", 0};
    for (const wchar_t** word = readers; *word; word++)
      if (!wcscmp(words[i], *word)) copy(stdin, input);
  }
  fclose(request);
  fclose(input);

  char id[16];
  sprintf(id, "%lu", GetCurrentProcessId());
  const char* command[] = {PYTHON, "-I", "-S", SCRIPT, id, NULL};
  long (*spawn)(const char**, int) =
      (void*)GetProcAddress(GetModuleHandleA("ntdll"), "__wine_unix_spawnvp");
  int status = spawn(command, TRUE);

  const char* kinds[] = {"out", "err", "request", "in"};
  for (int i = 0; i < 4; i++) {
    FILE* file = i < 2 ? fopen(path_of(kinds[i]), "rb") : NULL;
    if (file) copy(file, i ? stderr : stdout), fclose(file);
    remove(path_of(kinds[i]));
  }
  return status;
}
