#!/bin/sh
# Remakes the encoded fixtures from the first two seconds of the bundled sample. Needs ffmpeg.
set -eu
cd "$(dirname "$0")"

speech="-t 2 -i ../../../../samples/hello.flac"
picture="-f lavfi -i color=size=16x16:rate=5:duration=2"
centre_of_six="-af pan=5.1|FC=c0"

encode() {
    name=$1
    shift
    ffmpeg -v error "$@" -map_metadata -1 -fflags +bitexact -flags +bitexact - >"$name"
}

# For containers that go back to fill in their header.
encode_seekable() {
    name=$1
    shift
    ffmpeg -v error -y "$@" -fflags +bitexact -flags +bitexact "$name"
}

encode silk.opus $speech -c:a libopus -application voip -b:a 16k -cutoff 8000 -f ogg
encode hybrid.opus $speech -ar 48000 -c:a libopus -application voip -b:a 24k -f ogg
encode celt-stereo.opus $speech -ar 48000 -ac 2 -c:a libopus -application lowdelay -b:a 40k -page_duration 100000 -f ogg
encode surround.opus $speech $centre_of_six -ar 48000 -c:a libopus -b:a 96k -f ogg
encode vorbis.ogg $speech -ar 22050 -c:a libvorbis -q:a 1 -f ogg
encode piped.flac $speech -ar 8000 -f flac
encode piped.mp3 $speech -ar 22050 -b:a 32k -f mp3
encode adts.aac $speech -b:a 32k -f adts
encode surround.aac $speech $centre_of_six -b:a 64k -f adts
encode live.webm $speech -ar 48000 -c:a libopus -b:a 24k -live 1 -cluster_time_limit 500 -f webm
encode fragmented.mp4 $speech -b:a 32k -movflags empty_moov+default_base_moof -frag_duration 500000 -f mp4

encode_seekable tagged.mp3 $speech -f lavfi -i color=size=16x16:duration=0.04 -map 0 -map 1 -c:v png \
    -ar 44100 -ac 2 -q:a 8 -metadata title=Fox -write_id3v1 1
encode_seekable index-last.m4a $speech -ar 44100 -b:a 32k
encode_seekable index-first.m4a $speech -b:a 32k -movflags +faststart
encode_seekable surround.m4a $speech $centre_of_six -b:a 64k
encode_seekable opus.mp4 $speech -c:a libopus -b:a 24k
encode_seekable video.mp4 $picture $speech -c:v libx264 -b:a 32k
encode_seekable video.webm $picture $speech -c:v libvpx -c:a libopus -b:a 24k
encode_seekable late-sound.mp4 $picture -itsoffset 1 $speech -c:v libx264 -b:a 32k
encode_seekable late-sound.webm $picture -itsoffset 1 $speech -c:v libvpx -c:a libopus -b:a 24k
encode_seekable no-sound.mp4 $picture -c:v libx264
encode_seekable ac3.mkv -t 0.2 -i ../../../../samples/hello.flac -ar 32000 -c:a ac3 -b:a 32k
